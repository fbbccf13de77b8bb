#pragma once

#include <stop_token>
#include <string>
#include <vector>

#include "base/result.h"

namespace hermitfs {

// What an SshSession needs of an OpenSSH configuration.
struct SshConfig {
  std::string user;
  std::string proxy_command;  // for /bin/sh, with its % tokens filled in
  bool checks_host_key = true;
  std::string known_as;  // the host's name in known_hosts
  int port = 22;
  std::vector<std::string> known_hosts_files;
};

// Has `ssh -G` evaluate `text` for the first Host in it. Lines before that Host are noise.
Result<SshConfig> read_ssh_config(const std::string& text, const std::stop_token& stop);

}  // namespace hermitfs
