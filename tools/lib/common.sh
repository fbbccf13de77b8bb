# shellcheck shell=bash
# Shared by the scripts in tools/, which source it.

repository=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
tool_cache=${XDG_CACHE_HOME:-$HOME/.cache}/hermitfs-tests
jobs=${JOBS:-$(nproc)}
export CCACHE_BASEDIR=$repository

fail() {
  echo "$(basename "$0"): $*" >&2
  exit 1
}

packages_in() {
  awk -v groups=" $* " 'index(groups, " " $1 " ") { for (i = 2; i <= NF; i++) print $i }' \
    "$repository/tools/lib/packages.txt"
}

# Installs those of the named packages that are missing.
install_named() {
  if ! command -v apt-get >/dev/null; then
    echo "This is not Debian, so nothing is installed. You need the equivalents of: $*" >&2
    return
  fi
  local package missing=() as_root=()
  for package; do
    dpkg-query -Wf '${db:Status-Status}\n' "$package" 2>/dev/null | grep -qx installed || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  if ((EUID)); then
    command -v sudo >/dev/null || fail "there is no sudo; as root, run: apt-get install ${missing[*]}"
    as_root=(sudo)
  fi
  echo "Installing ${missing[*]}"
  "${as_root[@]}" apt-get update -qq || echo "Going on with the package lists as they are." >&2
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}" ||
    fail "could not install ${missing[*]}"
}

install_groups() {
  local packages
  mapfile -t packages < <(packages_in "$@")
  install_named "${packages[@]}"
}

# Installs the compiler for $cross_cpu and unpacks its libraries in $cross_root. They are not
# installed, since a second architecture would tie the system's libc to that one's version.
install_cross_toolchain() {
  local architecture=arm64
  cross_cpu=aarch64
  [[ $(uname -m) != aarch64 ]] || architecture=amd64 cross_cpu=x86_64
  install_named "g++-${cross_cpu/_/-}-linux-gnu"
  cross_root=$tool_cache/$architecture
  [[ ! -d $cross_root ]] || return 0

  mkdir -p "$tool_cache"
  local work archive
  work=$(mktemp -d "$cross_root.XXXXXX")
  local apt=(apt-get -qq -o "APT::Architecture=$architecture" -o "APT::Architectures=$architecture"
    -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work" -o Dir::State::Status=/dev/null
    -o "APT::Sandbox::User=$(id -un)")
  mkdir -p "$work/lists/partial"
  "${apt[@]}" update || echo "Going on with the package lists that arrived." >&2
  (cd "$work" && "${apt[@]}" download libzstd-dev libxxhash-dev) || fail "could not fetch the $architecture libraries"
  for archive in "$work"/*.deb; do dpkg-deb --extract "$archive" "$work/root"; done
  mv -T "$work/root" "$cross_root"
  rm -rf "$work"
}

# usage: configure FOLDER [MESON_OPTION]...
# Reconfiguring finds what was installed meanwhile, but only `meson configure` changes every option.
configure() {
  local folder=$repository/$1 options=(-Doptimization=2 "${@:2}") log
  log=$(
    exec 2>&1
    if [[ -f $folder/build.ninja ]]; then
      meson configure "$folder" "${options[@]}" && meson setup --reconfigure "$folder" "$repository"
    else
      meson setup "$folder" "$repository" "${options[@]}"
    fi
  ) || { echo "$log" >&2 && return 1; }
}

# usage: compile FOLDER [TARGET]...
compile() {
  ninja -C "$repository/$1" -j "$jobs" "${@:2}"
}
