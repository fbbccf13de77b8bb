#include "pager.h"

#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <ranges>
#include <string>

#include "base/process.h"
#include "base/text.h"

namespace hermitfs {
namespace {

std::string printable_with_tabs(std::string_view line) {
  std::string text;
  for (const auto part : std::views::split(line, '\t'))
    text += printable({part.begin(), part.end()}) + '\t';
  if (!text.empty()) text.pop_back();
  return text;
}

}  // namespace

Pager::Pager()
    : is_terminal_(::isatty(STDOUT_FILENO) != 0),
      is_coloured_(is_terminal_ && environment_variable("TERM") != "dumb" &&
                   environment_variable("NO_COLOR").empty()) {}

Pager::~Pager() {
  if (out_ == nullptr || out_ == stdout) return;
  std::signal(SIGINT, SIG_IGN);  // it is the pager's to handle
  ::pclose(out_);
}

void Pager::start() {
  std::string pager(environment_variable("PAGER"));
  if (std::getenv("PAGER") == nullptr && find_program("less")) pager = "less";
  if (is_terminal_ && !pager.empty() && environment_variable("TERM") != "dumb") {
    ::setenv("LESS", "FRX", 0);  // leave after one screen, pass colours, keep the text
    out_ = ::popen(pager.c_str(), "we");
  }
  if (out_ == nullptr) out_ = stdout;
}

Status Pager::write_line(std::string_view line, std::string_view colour) {
  if (out_ == nullptr) start();
  std::string text = is_terminal_ ? printable_with_tabs(line) : std::string(line);
  if (is_coloured_ && !colour.empty()) text = "\x1b[" + std::string(colour) + 'm' + text + "\x1b[m";
  text += '\n';
  return std::fwrite(text.data(), 1, text.size(), out_) == text.size() ? Status()
                                                                       : os_error("stdout");
}

}  // namespace hermitfs
