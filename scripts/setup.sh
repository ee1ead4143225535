# Sourced by the other scripts. Each function installs only what is missing, and says so.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

BUILD_PACKAGES=(g++ cmake ninja-build ccache liburing-dev libnuma-dev libtbb-dev libhwy-dev
  libgloo-dev libfmt-dev libxxhash-dev nlohmann-json3-dev rapidjson-dev)
TEST_PACKAGES=(libgtest-dev libopenblas-dev python3)
CUDA_12=$PWD/build/toolkit
# One more than the cores, since many tests wait for the drive, a rank or a deadline.
TEST_PROCESSES=$(($(nproc) < 8 ? $(nproc) + 1 : 8))
export CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}
export CXX=${CXX:-c++} # One name for the compiler, so that all builds share ccache's results.

say() {
  printf '\n== %s\n' "$*" >&2
}

# Usage: show_progress LABEL LOG OWNER
# One line that is redrawn on a terminal, and a line now and then anywhere else.
show_progress() {
  local start=$SECONDS due=20 seconds line
  while sleep 1 2>/dev/null && kill -0 "$3" 2>/dev/null; do
    seconds=$((SECONDS - start))
    line=$(tail -n 20 "$2" | tr '\r' '\n' |
      awk 'NF && !/^ *Start +[0-9]+:/ { $1 = $1; last = $0 } END { print last }')
    printf -v line '%s, %d:%02d  %s' "$1" $((seconds / 60)) $((seconds % 60)) "$line"
    if [[ -t 2 ]]; then
      printf '\e[K%.79s\r' "$line" >&2
    elif ((seconds >= due)); then
      printf '%.120s\n' "$line" >&2
      due=$((seconds + 20))
    fi
  done
}

# Usage: with_progress LABEL COMMAND...
# Of a command that succeeds, only the warnings and CTest's summary are shown.
with_progress() {
  local log status=0 owner=$BASHPID ticker
  log=$(mktemp)
  show_progress "$1" "$log" "$owner" >/dev/null &
  ticker=$!
  "${@:2}" >"$log" 2>&1 || status=$?
  kill "$ticker" 2>/dev/null || true
  wait "$ticker" 2>/dev/null || true
  [[ ! -t 2 ]] || printf '\e[K' >&2
  if ((status)); then
    cat "$log" >&2
  else
    grep -E -A 2 ': warning:|^ *CMake Warning|^WARNING:' "$log" >&2 || true
    sed -n '/% tests passed/,$p' "$log"
  fi
  rm "$log"
  return "$status"
}

need_packages() {
  local package missing=() as_root=()
  if ! command -v apt-get >/dev/null; then
    say "There is no apt here, so these are taken to be installed: $*"
    return
  fi
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || as_root=(sudo)
  say "Installing system packages: ${missing[*]}"
  "${as_root[@]}" apt-get update -qq
  with_progress Installing "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -q --no-install-recommends "${missing[@]}"
}

# Usage: requirements PYTHON [EXTRA...]    Building a wheel needs none of the package's own.
requirements() {
  "$1" - "${@:2}" <<'END'
import sys, tomllib
file = tomllib.load(open("pyproject.toml", "rb"))
extras = [r for extra in sys.argv[1:] for r in file["project"]["optional-dependencies"][extra]]
own = [] if sys.argv[1:] == ["wheel"] else file["project"]["dependencies"]
print(*file["build-system"]["requires"], *own, *extras)
END
}

# Usage: install_requirements ENVIRONMENT "REQUIREMENT..."
install_requirements() {
  local words
  grep -qsxF -- "$2" "$1/installed" && return
  read -ra words <<<"$2"
  say "Installing Python packages in $1: $2"
  [[ $2 != *torch* ]] || echo "PyTorch is a few GB, unless it is already there." >&2
  with_progress Installing "$1/bin/pip" install --disable-pip-version-check "${words[@]}"
  echo "$2" >>"$1/installed"
}

# Usage: need_environment FOLDER
need_environment() {
  [[ ! -x $1/bin/pip ]] || return 0
  python3 -c 'import ensurepip' 2>/dev/null || need_packages python3-venv
  [[ -e $(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h ]] ||
    need_packages python3-dev
  if python3 -c 'import sys; sys.exit(sys.version_info >= (3, 11))'; then
    say "Python 3.11 or newer must be first on the PATH as python3."
    exit 2
  fi
  python3 -m venv "$1"
}

# Makes .venv, with the package's requirements and those of the named extras.
need_python() {
  need_environment .venv
  local wanted
  wanted=$(requirements .venv/bin/python "$@")
  install_requirements .venv "$wanted"
}

# The toolkit of wheels and packs. What CUDA 13 builds would need a driver of 580 or newer.
need_cuda_12() {
  [[ ! -e $CUDA_12/installed ]] || return 0
  need_environment "$CUDA_12-installer"
  install_requirements "$CUDA_12-installer" py-rattler
  say "Installing CUDA 12 in $CUDA_12"
  with_progress Installing "$CUDA_12-installer/bin/python" scripts/install_cuda.py "$CUDA_12"
  touch "$CUDA_12/installed"
}

# Uses that toolkit where a build needs CUDA and the machine has no nvcc that works.
need_nvcc() {
  [[ -z ${CUDACXX-} ]] || return 0
  cmake -DOVERSPILL_CUDA="${OVERSPILL_CUDA:-AUTO}" -P cmake/find_nvcc.cmake 2>/dev/null && return
  need_cuda_12
  export CUDACXX=$CUDA_12/bin/nvcc
}

# Usage: require_machine_code FILE    A driver older than the toolkit cannot compile its PTX.
require_machine_code() {
  local architecture listed
  listed=$("$CUDA_12/bin/cuobjdump" --list-elf "$1")
  for architecture in sm_80 sm_90 sm_100 sm_120; do
    [[ $listed == *."$architecture".* ]] || { say "$1 has no code for $architecture." && exit 1; }
  done
}

# Usage: install_overspill PYTHON BUILD_DIRECTORY
# After a release build, ccache has everything but the bindings.
install_overspill() {
  need_nvcc
  with_progress Building "$1" -m pip install --verbose --disable-pip-version-check \
    --no-build-isolation --no-deps --config-settings build-dir="$2" --editable .
}

# Usage: run_pytest ENVIRONMENT [WORD...]
run_pytest() {
  # Hundreds of processes import the tests, and each would compile them again without bytecode.
  env -u PYTHONDONTWRITEBYTECODE "$1/bin/pytest" --quiet --numprocesses "$TEST_PROCESSES" \
    --dist worksteal "${@:2}"
}

need_overspill() {
  need_packages "${BUILD_PACKAGES[@]}"
  need_python "$@"
  say "Building Overspill into .venv"
  install_overspill .venv/bin/python build/python
}

configure() {
  if [[ $1 == cuda12 ]]; then need_cuda_12; else need_nvcc; fi
  cmake --preset "$1" -DOVERSPILL_CUDA="${OVERSPILL_CUDA:-AUTO}" --log-level=WARNING >/dev/null
}

build() {
  need_packages "${BUILD_PACKAGES[@]}" "${TEST_PACKAGES[@]}"
  say "Building the preset $1"
  configure "$1"
  with_progress Building cmake --build --preset "$@"
}
