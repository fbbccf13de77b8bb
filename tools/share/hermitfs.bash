# shellcheck shell=bash
# Completion for hermitfs. Commands, options and schemes are read from its help, so they are never stale.

# Adds the candidates on stdin that start with the word being completed. They stay text: compgen -W
# would expand them.
_hermitfs_offer() {
  local candidate
  while IFS= read -r candidate; do
    [[ $candidate == "$current"* ]] && COMPREPLY+=("$candidate")
  done
  return 0
}

_hermitfs_mountpoints() {
  local mountpoint type
  while read -r _ mountpoint type _; do
    [[ $type == fuse.hermitfs ]] && printf '%b\n' "${mountpoint//\\/\\0}"
  done </proc/self/mounts
}

# The word that stands for the value of the option $2 in the help text $1.
_hermitfs_placeholder() {
  awk -v option="$2" '/^  -[^ ]* [^ ]/ && index("," $1 ",", "," option ",") { print $2 }' <<<"$1"
}

_hermitfs_value() {
  case $1 in
    DIR) compopt -o dirnames 2>/dev/null ;;
    FILE | DEST | PROGRAM) compopt -o default 2>/dev/null ;;
    OPTIONS) _hermitfs_offer < <(printf '%s\n' ro exec allow_other reconnect port= IdentityFile=) ;;
    *'|'*) _hermitfs_offer <<<"${1//|/$'\n'}" ;;
  esac
  return 0
}

_hermitfs_operand() {
  case $1 in
    unmount)
      compopt -o filenames 2>/dev/null
      _hermitfs_offer < <(_hermitfs_mountpoints)
      ;;
    mount | explain | recreate | doctor)
      _hermitfs_offer < <("$program" mount --help | grep '^  SOURCE' | grep -oE '[a-z]+://')
      ((${#COMPREPLY[@]})) && compopt -o nospace 2>/dev/null
      [[ $1 == mount ]] && compopt -o plusdirs 2>/dev/null
      ;;
    list | prune) ;;
    *) compopt -o dirnames 2>/dev/null ;;
  esac
  return 0
}

_hermitfs() {
  local program=${COMP_WORDS[0]} command=${COMP_WORDS[1]} current=${COMP_WORDS[COMP_CWORD]}
  local previous=${COMP_WORDS[COMP_CWORD - 1]} help placeholder
  COMPREPLY=()
  if ((COMP_CWORD == 1)); then
    _hermitfs_offer < <("$program" --help | awk '/^  [a-z]/ { print $1 } END { print "--help\n--version" }')
    return
  fi
  if [[ " ${COMP_WORDS[*]:1:COMP_CWORD-1} " == *" -- "* ]]; then
    compopt -o default 2>/dev/null
    [[ $previous == -- ]] && _hermitfs_offer < <(compgen -c -- "$current")
    return 0
  fi

  help=$("$program" "$command" --help 2>/dev/null) || return 0
  placeholder=$(_hermitfs_placeholder "$help" "$previous")
  if [[ -n $placeholder ]]; then
    _hermitfs_value "$placeholder"
  elif [[ $current == -* ]]; then
    _hermitfs_offer < <(awk '/^  -/ { gsub(",", "\n", $1); print $1 }' <<<"$help")
  else
    _hermitfs_operand "$command"
  fi
}

complete -F _hermitfs hermitfs
