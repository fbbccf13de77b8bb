share = get_option('datadir')
install_data('hermitfs.bash', rename: 'hermitfs', install_dir: share / 'bash-completion/completions')

# Debian's zsh looks in site-functions only below /usr/local, and systemd in lib only below /usr.
zsh_functions = get_option('prefix') == '/usr' ? 'vendor-completions' : 'site-functions'
install_data('hermitfs.zsh', rename: '_hermitfs', install_dir: share / 'zsh' / zsh_functions)
configure_file(
  input: 'hermitfs@.service.in',
  output: 'hermitfs@.service',
  configuration: {'PROGRAM': get_option('prefix') / get_option('bindir') / 'hermitfs'},
  install_dir: (get_option('prefix').startswith('/usr') ? 'lib' : share) / 'systemd/user',
)

install_man('hermitfs.1')
