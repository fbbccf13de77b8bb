#compdef hermitfs
# Completion for hermitfs. Commands, options and schemes are read from its help, so they are never stale.

local program=$words[1] command=$words[2] line name action
local -a commands specs mountpoints fields match mbegin mend
setopt local_options extended_glob

if (( CURRENT == 2 )); then
  for line in ${(f)"$($program --help)"}; do
    [[ $line == (#b)'  '([a-z]##)' '##(*) ]] && commands+=("$match[1]:$match[2]")
  done
  _describe command commands
  return
fi

local dashes=${words[(i)--]}
if (( dashes < CURRENT )); then
  shift $dashes words
  (( CURRENT -= dashes ))
  _normal
  return
fi

# An option's line is "  -F,--ssh-config FILE   Help"; a long one has its help on the next line.
local help=${"$($program $command --help 2>/dev/null)"//$'\n'   ' '##/  }
local -a parts
for line in ${(f)help}; do
  [[ $line == (#b)'  '(-[^ ]##)((' '[^ ]##)#)'  '' '#(*) ]] || continue
  parts=("$match[@]")
  fields=(${=parts[2]})
  case $fields[1] in
    '') action= ;;
    DIR | DEST) action=':folder:_directories' ;;
    FILE | PROGRAM) action=':file:_files' ;;
    *'|'*) action=":value:(${fields[1]//\|/ })" ;;
    *) action=":$fields[1]: " ;;
  esac
  for name in ${(s:,:)parts[1]}; do
    specs+=("*${name}[${parts[4]//[][]/}]$action")
  done
done

local -a schemes=(${(f)"$($program mount --help | grep '^  SOURCE' | grep -oE '[a-z]+://')"})
local sources='sources:source:compadd -S "" -a schemes'
case $command in
  unmount)
    for line in ${(f)"$(</proc/self/mounts)"}; do
      fields=(${=line})
      [[ $fields[3] == fuse.hermitfs ]] && mountpoints+=(${(g:o:)fields[2]})
    done
    specs+=('1:mountpoint:compadd -a mountpoints')
    ;;
  mount) specs+=('*:source or mountpoint:{_alternative $sources folders:mountpoint:_directories}') ;;
  explain | recreate | doctor) specs+=('1:source:{_alternative $sources}') ;;
  list | prune) ;;
  *) specs+=('1:folder:_directories') ;;
esac

shift words
(( CURRENT-- ))
_arguments $specs
