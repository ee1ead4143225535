# Sourced by the other scripts. Each function installs only what is missing, and says so.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

BUILD_PACKAGES=(g++ cmake ninja-build ccache liburing-dev libnuma-dev libtbb-dev libhwy-dev
  libgloo-dev libfmt-dev libxxhash-dev nlohmann-json3-dev rapidjson-dev)
TEST_PACKAGES=(libgtest-dev libopenblas-dev)
TEST_PROCESSES=$(($(nproc) < 8 ? $(nproc) : 8))
export CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}
export CXX=${CXX:-c++} # One name for the compiler, so that all builds share ccache's results.

say() {
  printf '\n== %s\n' "$*" >&2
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
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# Usage: requirements PYTHON [EXTRA...]
requirements() {
  "$1" - "${@:2}" <<'END'
import sys, tomllib
file = tomllib.load(open("pyproject.toml", "rb"))
extras = [r for extra in sys.argv[1:] for r in file["project"]["optional-dependencies"][extra]]
print(*file["build-system"]["requires"], *file["project"]["dependencies"], *extras)
END
}

# Usage: install_requirements ENVIRONMENT "REQUIREMENT..."
install_requirements() {
  local words
  grep -qsxF -- "$2" "$1/installed" && return
  read -ra words <<<"$2"
  say "Installing Python packages in $1 (PyTorch is a few GB): $2"
  "$1/bin/pip" install --quiet --disable-pip-version-check "${words[@]}"
  echo "$2" >>"$1/installed"
}

# Makes .venv, with the package's requirements and those of the named extras.
need_python() {
  if [[ ! -x .venv/bin/pip ]]; then
    python3 -c 'import ensurepip' 2>/dev/null || need_packages python3-venv
    [[ -e $(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h ]] ||
      need_packages python3-dev
    if python3 -c 'import sys; sys.exit(sys.version_info >= (3, 11))'; then
      say "Python 3.11 or newer must be first on the PATH as python3."
      exit 2
    fi
    python3 -m venv .venv
  fi
  local wanted
  wanted=$(requirements .venv/bin/python "$@")
  install_requirements .venv "$wanted"
}

need_overspill() {
  need_packages "${BUILD_PACKAGES[@]}"
  need_python "$@"
  say "Building Overspill into .venv"
  .venv/bin/pip install --quiet --disable-pip-version-check --no-build-isolation --no-deps \
    --config-settings build-dir=build/python --editable .
}

configure() {
  cmake --preset "$1" -DOVERSPILL_CUDA="${OVERSPILL_CUDA:-AUTO}" --log-level=WARNING >/dev/null
}

build() {
  need_packages "${BUILD_PACKAGES[@]}" "${TEST_PACKAGES[@]}"
  say "Building the preset $1"
  configure "$1"
  cmake --build --preset "$@" -- --quiet
}
