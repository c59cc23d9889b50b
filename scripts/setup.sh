# Sourced by the other scripts, from the top of the checkout. It says what it installs before it does so.

if [ "$(uname -s)" != Linux ]; then
  echo "skillq's sandboxes need Linux. Here, run: scripts/compose-env && docker compose up --build" >&2
  exit 1
fi
PATH="$PWD/.venv/bin:$PATH:$PWD/.tools/bin:/usr/sbin:/sbin"

can_use_apt() {
  command -v apt-get >/dev/null && { [ "$(id -u)" = 0 ] || { command -v sudo >/dev/null && sudo -v; }; }
}

as_admin() {
  if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

apt_install() {
  echo "Installing with apt: $*" >&2
  as_admin apt-get update -qq
  as_admin env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >/dev/null
}

# need PROGRAM:APT_PACKAGE:CONDA_PACKAGE... Either package may be empty, where there is none.
need() {
  local each program apt conda from_apt=() from_conda=() lacking=()
  for each in "$@"; do
    IFS=: read -r program apt conda <<<"$each"
    if command -v "$program" >/dev/null; then
      continue
    elif [ -n "$apt" ] && can_use_apt; then
      from_apt+=("$apt")
    elif [ -n "$conda" ] && command -v micromamba >/dev/null; then
      from_conda+=("$conda")
    else
      lacking+=("${apt:-${conda:-$program}}")
    fi
  done
  if [ ${#lacking[@]} != 0 ]; then
    echo "Install these with your package manager, then run this again: ${lacking[*]}" >&2
    exit 1
  fi
  [ ${#from_apt[@]} = 0 ] || apt_install "${from_apt[@]}"
  if [ ${#from_conda[@]} != 0 ]; then
    echo "Installing into .tools with micromamba: ${from_conda[*]}" >&2
    micromamba "$([ -d .tools ] && echo install || echo create)" -q -y -p "$PWD/.tools" -c conda-forge "${from_conda[@]}"
  fi
}

# Installing the package that holds it may start a Prometheus server, so the one program is unpacked into .venv.
need_promtool() {
  command -v promtool >/dev/null && return
  command -v apt-get >/dev/null || need promtool::
  echo "Unpacking promtool into .venv" >&2
  local package=promtool
  ! can_use_apt || as_admin apt-get update -qq
  apt-cache show promtool 2>/dev/null | grep '^Filename' >/dev/null || package=prometheus
  (cd .venv && apt-get download -qq "$package" && dpkg-deb -x "$package"_*.deb unpacked &&
    mv unpacked/usr/bin/promtool bin && rm -r "$package"_*.deb unpacked)
}

find_python() {
  local python
  for python in python3 python3.13 python3.12 python3.11; do
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo "$python" && return
  done
  echo "skillq needs Python 3.11 or later." >&2
  return 1
}

# make_venv EXTRA
make_venv() {
  local python stamp=".venv/has-$1"
  if [ ! -x .venv/bin/pip ]; then
    python=$(find_python)
    "$python" -c 'import ensurepip' 2>/dev/null || apt_install python3-venv
    "$python" -m venv .venv
  fi
  if ! cat pyproject.toml constraints.txt | cmp -s - "$stamp"; then
    echo "Installing skillq[$1] into .venv" >&2
    .venv/bin/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable ".[$1]"
    cat pyproject.toml constraints.txt >"$stamp"
  fi
}

need redis-server:redis-server:redis-server bwrap:bubblewrap:bubblewrap
