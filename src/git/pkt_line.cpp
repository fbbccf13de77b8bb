#include "git/pkt_line.h"

#include <fmt/format.h>

#include "base/text.h"

namespace hermitfs::git {

std::string pkt_line(std::string_view text) {
  return fmt::format("{:04x}{}\n", text.size() + 5, text);
}

std::optional<std::string_view> take_pkt_line(std::string_view& rest) {
  const size_t size = parse_number(rest.substr(0, 4), 16).value_or(0);
  if (size <= 4 || size > rest.size()) return std::nullopt;
  std::string_view line = rest.substr(4, size - 4);
  rest.remove_prefix(size);
  if (line.ends_with('\n')) line.remove_suffix(1);
  return line;
}

// Lines of "ID NAME" and "shallow ID". The first has the capabilities after a NUL.
Result<Advertisement> parse_advertisement(std::string_view text) {
  Advertisement advertised;
  GitRefs refs;
  while (const std::optional<std::string_view> line = take_pkt_line(text)) {
    if (line->find(" object-format=sha256") != std::string_view::npos)
      advertised.object_format = "sha256";
    GitRef ref = GitRef::parse(line->substr(0, line->find('\0')));
    if (ref.id == "shallow" && is_id(ref.name))
      advertised.shallow.push_back(ref.name);
    else
      refs.refs.push_back(std::move(ref));
  }
  if (!text.starts_with("0000")) return Error{EPROTO, "git in the sandbox listed its refs wrongly"};
  for (std::string& branch : split_records(text.substr(4))) refs.branch = std::move(branch);
  advertised.tips = Tips::checked(refs);
  return advertised;
}

}  // namespace hermitfs::git
