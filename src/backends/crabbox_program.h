#pragma once

// Which Crabbox CLI is run.

#include <optional>
#include <string>
#include <string_view>

#include "base/result.h"

namespace hermitfs {

// The one that `binary` names, unless that is empty. Otherwise the user's own, from a checkout
// beside ours or from PATH. Where that is missing, broken or too old, the one that `doctor --fix`
// installed.
Result<std::string> find_crabbox(const std::string& binary);

// Where `doctor --fix` unpacks a release. Nothing is made.
Result<std::string> installed_crabbox_folder();

// What `--version` prints, on one line. ENOTSUP if that is a release older than hermitfs needs.
Result<std::string> check_crabbox_version(const std::string& program);

// The way out of a Crabbox that is missing or too old, as the end of a sentence.
std::string crabbox_upgrade_advice(const std::string& binary);

}  // namespace hermitfs
