#pragma once

// How a command joins the command line: derive from Command, and list it in commands.h and
// main.cpp.

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/result.h"

namespace CLI {
class App;
}

namespace hermitfs {

inline constexpr int kExitFailure = 1;
inline constexpr int kExitUsage = 2;

// Declares a command's options and operands. It keeps CLI11, which is slow to compile, out of the
// commands' files. The variables must outlive the parse.
class Arguments {
 public:
  explicit Arguments(CLI::App& app) : app_(app) {}

  // `names` is like "-f,--foreground".
  void flag(const std::string& names, bool& value, const std::string& help);
  // --NAME sets it, and --no-NAME, which the help leaves out, clears it.
  void toggle(const std::string& name, std::optional<bool>& value, const std::string& help);
  // A flag that the help leaves out.
  void hidden_flag(const std::string& name, bool& value);

  // `placeholder` stands for the value in the help: "DIR".
  void option(const std::string& names, const std::string& placeholder,
              std::optional<std::string>& value, const std::string& help);
  // An option that may be repeated, with one value each time.
  void option(const std::string& names, const std::string& placeholder,
              std::vector<std::string>& values, const std::string& help);
  void required_option(const std::string& names, const std::string& placeholder, std::string& value,
                       const std::string& help);

  void operand(const std::string& name, std::optional<std::string>& value, const std::string& help);
  void required_operand(const std::string& name, std::string& value, const std::string& help);
  // One or more.
  void operands(const std::string& name, std::vector<std::string>& values, const std::string& help);
  // The optional DIR of the commands that work on a mount. Its default is the current folder.
  void folder_operand(std::string& folder);
  // All that follows "--", untouched.
  void trailing(std::vector<std::string>& words, const std::string& help);
  // Likewise for a command to run. If one is given without "--", the error shows where that
  // belongs.
  void trailing_command(std::vector<std::string>& words, const std::string& help);

  // The help starts with these.
  struct Example {
    std::string words;  // those after "hermitfs"
    std::string effect;
  };
  void examples(const std::vector<Example>& list);
  // In the help, the options that are declared next stand under this.
  void heading(const std::string& title);

  // Null unless trailing() was called.
  std::vector<std::string>* trailing_words() const { return trailing_words_; }
  bool takes_command() const { return takes_command_; }

 private:
  CLI::App& app_;
  std::vector<std::string>* trailing_words_ = nullptr;
  bool takes_command_ = false;
};

class Command {
 public:
  virtual ~Command() = default;

  virtual void declare(Arguments& arguments) = 0;
  // The exit status. An error is printed and gives failure_status(), or kExitUsage if it came from
  // usage_error().
  virtual Result<int> run() = 0;

  virtual int failure_status() const { return kExitFailure; }
  virtual int usage_status() const { return kExitUsage; }
};

// Negative, so that it cannot be mistaken for an errno.
inline constexpr int kUsageErrorCode = -1;
inline Error usage_error(std::string message) { return {kUsageErrorCode, std::move(message)}; }

}  // namespace hermitfs
