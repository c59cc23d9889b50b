// JSON parsing that preserves the digits of numbers that a float cannot represent.

const TOKENS = /("(?:[^"\\]|\\.)*")(\s*:)?|-?\d[\d.eE+-]*|[{}]/g;

/** Thrown for valid JSON input that would change when parsed. */
export class LossyJsonError extends Error {}

export const isObject = (value) => Object.getPrototypeOf(value ?? 0) === Object.prototype;
const isInteger = (source) => /^-?\d+$/.test(source);
const getDigits = (source) => source.replace(/e.*|\D/gi, "").replace(/^0+|0+$/g, "");
const fitsFloat = (source) => Number.isFinite(+source) && getDigits(String(+source)) === getDigits(source);
const isExact = (source) => (isInteger(source) ? Number.isSafeInteger(+source) : fitsFloat(source));

/**
 * Parses `text`. Each number for which `shouldPreserve(source)` is true stays raw JSON, if the browser supports that.
 */
function parsePreservingNumbers(text, shouldPreserve) {
  if (!JSON.rawJSON) return JSON.parse(text);
  const reviveNumber = (_, value, { source }) =>
    typeof value === "number" && shouldPreserve(source) ? JSON.rawJSON(source) : value;
  return JSON.parse(text, reviveNumber);
}

/** JSON.parse, except that a number that a float cannot hold keeps its digits. */
export function parseResponse(text) {
  return /[\d.]{16}/.test(text) ? parsePreservingNumbers(text, (source) => !isExact(source)) : JSON.parse(text);
}

/** JSON.parse, except that numbers are sent as typed. Throws LossyJsonError for a rounded number or a repeated key. */
export function parseTyped(text) {
  const value = parsePreservingNumbers(text, (source) => source !== String(+source) || !isExact(source));
  const keySets = [];
  for (const [token, string, colon] of text.matchAll(TOKENS)) {
    if (token === "{") keySets.push(new Set());
    else if (token === "}") keySets.pop();
    else if (colon) addKey(keySets.at(-1), JSON.parse(string));
    else if (!string) checkNumber(token);
  }
  return value;
}

function addKey(keys, key) {
  if (keys.has(key)) throw new LossyJsonError(`has the key ${JSON.stringify(key)} twice.`);
  keys.add(key);
}

function checkNumber(source) {
  if (isExact(source) || (isInteger(source) && JSON.rawJSON)) return;
  throw new LossyJsonError(
    `${source} would become ${+source}. Round it, or send it as a string if the skill takes one.`,
  );
}
