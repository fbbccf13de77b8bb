#pragma once

// Git's wire format, as far as a fetch from the sandbox needs it; see gitprotocol-pack(5).

#include <optional>
#include <string>
#include <string_view>

#include "git/store.h"

namespace hermitfs::git {

std::string pkt_line(std::string_view text);
// Removes one from the start of `rest`, and returns its text. Nothing at a flush or a malformed
// one.
std::optional<std::string_view> take_pkt_line(std::string_view& rest);

struct Advertisement {
  Tips tips;
  Ids shallow;
  std::string object_format = "sha1";
};

// `text` is the output of `git upload-pack --advertise-refs`, and then the ref that HEAD names.
Result<Advertisement> parse_advertisement(std::string_view text);

}  // namespace hermitfs::git
