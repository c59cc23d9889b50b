-- Decides which jobs a token with `allow` or `domains` may see. The calling script checks the project. It only reads.
-- uses: loaders
--
-- A job is visible if the token submitted its request, or allows its skill and that of each of its ancestors.
-- An approval step has no skill of its own. An ad-hoc workflow counts as all the skills that it pins.

-- Returns the Lua pattern for the `members` of a glob's `[...]`. Names contain only letters, digits and . _ -
local function compile_glob_set(members, is_negated)
  local listed_bytes = {}
  local index = 1
  while index <= #members do
    local first, last = string.match(members, '^(.)%-(.)', index)
    if first then
      for byte = string.byte(first), string.byte(last) do listed_bytes[byte] = true end
      index = index + 3
    else
      listed_bytes[string.byte(members, index)] = true
      index = index + 1
    end
  end
  local characters = {}
  for byte = string.byte('-'), string.byte('z') do
    local character = string.char(byte)
    if (listed_bytes[byte] or false) ~= is_negated and string.find(character, '[%w._-]') then
      characters[#characters + 1] = string.gsub(character, '%p', '%%%0')
    end
  end
  return '[ ' .. table.concat(characters) .. ']' -- No name has a space, and Lua rejects an empty set.
end

-- Returns the Lua pattern that matches the same skill names as Python's fnmatchcase(name, glob).
local function compile_glob(glob)
  local pattern = '^'
  local index = 1
  while index <= #glob do
    local negation, members, next_index = string.match(glob, '^%[(!?)(.[^%]]*)%]()', index)
    local character = string.sub(glob, index, index)
    if members then
      pattern = pattern .. compile_glob_set(members, negation == '!')
    elseif character == '*' then
      pattern = pattern .. '.*'
    elseif character == '?' then
      pattern = pattern .. '.'
    else
      pattern = pattern .. string.gsub(character, '%p', '%%%0')
    end
    index = next_index or index + 1
  end
  return pattern .. '$'
end

-- Returns the restrictions of `token_id` for `is_visible`. Returns nil, for which every job is visible, if `token_id`
-- is empty or the token allows every skill.
local function load_viewer(token_id)
  if token_id == '' then return nil end
  local token = cjson.decode(call('HGET', PREFIX .. TOKENS_KEY, token_id))
  if not (token.allow or token.domains) then return nil end
  local viewer = {id = token_id, visibility_by_job = {}}
  if token.domains then viewer.domains = split_to_set(table.concat(token.domains, ' ')) end
  for index, glob in ipairs(token.allow or {}) do
    viewer.patterns = viewer.patterns or {}
    viewer.patterns[index] = compile_glob(glob)
  end
  return viewer
end

local function allows_skill(viewer, name, domain)
  if viewer.domains and not viewer.domains[domain] then return false end
  if not viewer.patterns then return true end
  for _, pattern in ipairs(viewer.patterns) do
    if string.find(name, pattern) then return true end
  end
  return false
end

-- `digests` is separated by spaces, or false.
local function allows_pinned_skills(viewer, digests)
  for digest in string.gmatch(digests or '', '%S+') do
    local skill = load_skill(digest)
    if not (skill.name and allows_skill(viewer, skill.name, skill.domain)) then return false end
  end
  return true
end

-- Returns whether `viewer`, from `load_viewer`, may see the job `id`.
local function is_visible(viewer, id)
  if not viewer then return true end
  if viewer.visibility_by_job[id] == nil then
    local skill_name, domain, token_id, kind, parent_id, pinned_digests =
      unpack(call('HMGET', PREFIX .. JOB_PREFIX .. id, 'skill', 'domain', 'bearer', 'kind', 'parent', 'pinned'))
    local is_own_request = token_id == viewer.id
    local is_allowed
    if not skill_name then
      is_allowed = false
    elseif is_own_request or kind == 'approval' then
      is_allowed = true
    elseif string.find(skill_name, '^adhoc:') then
      is_allowed = allows_pinned_skills(viewer, pinned_digests)
    else
      is_allowed = allows_skill(viewer, skill_name, domain)
    end
    viewer.visibility_by_job[id] = is_allowed and (is_own_request or not parent_id or is_visible(viewer, parent_id))
  end
  return viewer.visibility_by_job[id]
end
