#include "transport/ssh_config.h"

#include <fmt/format.h>

#include <map>
#include <sstream>

#include "base/io.h"
#include "base/process.h"
#include "base/text.h"
#include "transport/cli_output.h"

namespace hermitfs {
namespace {

using SshValues = std::map<std::string, std::string, std::less<>>;

Result<SshValues> evaluate_ssh_config(const std::string& text, const std::string& alias,
                                      const std::stop_token& stop) {
  // ssh closes what it inherits, so it reads our own descriptor by its path.
  const UniqueFd file = TRY(memory_file(text));
  const std::string path = fmt::format("/proc/{}/fd/{}", ::getpid(), file.get());
  const ProgramResult ssh =
      TRY(run_program({{"ssh", "-G", "-F", path, "--", alias}}, {.timeout = 10s, .stop = stop}));
  if (ssh.status != 0)
    return Error{EPROTO, "ssh cannot read the sandbox's SSH configuration: " + one_line(ssh.err)};

  SshValues values;
  std::istringstream lines(ssh.out);
  for (std::string key, value; lines >> key && std::getline(lines, value);)
    values.emplace(key, value.erase(0, 1));
  return values;
}

// `ssh -G` leaves these for the moment of connecting.
std::string fill_in_tokens(std::string_view command, SshValues& values) {
  const std::map<char, std::string> tokens{{'%', "%"},
                                           {'h', values["hostname"]},
                                           {'n', values["host"]},
                                           {'p', values["port"]},
                                           {'r', values["user"]}};
  std::string filled;
  for (size_t i = 0; i < command.size(); ++i) {
    if (command[i] == '%' && i + 1 < command.size() && tokens.contains(command[i + 1]))
      filled += tokens.at(command[++i]);
    else
      filled += command[i];
  }
  return filled;
}

// `ssh -G` joins a list with spaces and drops the quotes. So the list is one path if `text` has it
// in quotes, and otherwise each path starts with a slash.
void add_paths(std::vector<std::string>& paths, std::string list, const std::string& text) {
  if (text.find('"' + list + '"') == std::string::npos)
    for (size_t end = 0; (end = list.find(" /")) != std::string::npos; list.erase(0, end + 1))
      paths.push_back(list.substr(0, end));
  if (!list.empty()) paths.push_back(std::move(list));
}

}  // namespace

Result<SshConfig> read_ssh_config(const std::string& text, const std::stop_token& stop) {
  const size_t start = ("\n" + text).find("\nHost ");
  if (start == std::string::npos)
    return Error{EPROTO, "the sandbox's SSH configuration names no Host"};
  std::string keyword;
  std::string alias;
  std::istringstream(text.substr(start)) >> keyword >> alias;
  SshValues values = TRY(evaluate_ssh_config(text.substr(start), alias, stop));
  if (values["proxycommand"].empty())
    return Error{EPROTO, "the sandbox's SSH configuration has no ProxyCommand"};

  const bool aliased = !values["hostkeyalias"].empty();
  SshConfig config{
      .user = values["user"],
      .proxy_command = fill_in_tokens(values["proxycommand"], values),
      .checks_host_key = values["stricthostkeychecking"] != "false",
      .known_as = values[aliased ? "hostkeyalias" : "hostname"],
      .port = aliased ? 22 : static_cast<int>(parse_number(values["port"]).value_or(22)),
  };
  for (const char* key : {"userknownhostsfile", "globalknownhostsfile"})
    add_paths(config.known_hosts_files, values[key], text);
  return config;
}

}  // namespace hermitfs
