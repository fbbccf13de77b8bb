plugin_folder = get_option('datadir') / 'hermitfs/openclaw-plugin'
install_data('openclaw.plugin.json', 'package.json', install_dir: plugin_folder)
install_subdir('src', install_dir: plugin_folder)
