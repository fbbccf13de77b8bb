#pragma once

#include <gtest/gtest.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>

#include "base/io.h"
#include "base/process.h"
#include "base/rel_path.h"

namespace hermitfs {

// A temporary folder, with short ways to fill it and to look into it.
class Workbench {
 public:
  using Path = std::filesystem::path;
  using Listing = std::map<std::string, std::string>;

  Workbench() : Workbench(std::filesystem::temp_directory_path()) {}
  explicit Workbench(const Path& parent) {
    std::signal(SIGIO, SIG_IGN);  // see sync::has_writer()
    std::string name = parent / "workbench-XXXXXX";
    root_ = std::filesystem::canonical(::mkdtemp(name.data()));
  }
  Workbench(const Workbench&) = delete;
  Workbench& operator=(const Workbench&) = delete;
  ~Workbench() { run({"sh", "-c", "chmod -R u+rwX . && rm -rf \"$PWD\""}); }

  static RelPath rel(std::string text) { return *RelPath::parse(std::move(text)); }
  const Path& root() const { return root_; }
  Path operator/(const Path& name) const { return root_ / name; }

  void write(const Path& name, std::string_view content = "") const {
    std::filesystem::create_directories((root_ / name).parent_path());
    std::ofstream(root_ / name, std::ios::binary) << content;
  }

  void link(const Path& name, const Path& target) const {
    std::filesystem::create_directories((root_ / name).parent_path());
    std::filesystem::create_symlink(target, root_ / name);
  }

  // Each path below `folder` with its content, "-> TARGET" or "/". It throws if a path goes
  // meanwhile, so wait for an agent's reply, and never for a listing to come right.
  Listing listing(const Path& folder) const {
    Listing found;
    for (const auto& entry : std::filesystem::recursive_directory_iterator(root_ / folder)) {
      std::string& what = found[entry.path().lexically_relative(root_ / folder)];
      if (entry.is_symlink())
        what = "-> " + std::filesystem::read_symlink(entry).string();
      else
        what = entry.is_directory() ? "/" : *read_file(entry.path(), SIZE_MAX);
    }
    return found;
  }

  // In this folder, which is also its home.
  ProgramResult run(std::vector<std::string> argv) const {
    const Environment environment = {"PATH=/usr/bin:/bin", "HOME=" + root_.string(),
                                     "GIT_CONFIG_NOSYSTEM=1"};
    return *run_program({std::move(argv), environment, root_}, {.keep = 16 << 20});
  }

 private:
  Path root_;
};

}  // namespace hermitfs
