#include "policy/git_config.h"

#include <algorithm>
#include <utility>

#include "base/text.h"

namespace hermitfs {
namespace {

// git has its own character classes, which no locale changes.
bool is_config_space(char c) { return c == ' ' || c == '\t' || c == '\n' || c == '\r'; }
bool is_config_letter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); }
bool is_config_key_part(char c) {
  return is_config_letter(c) || (c >= '0' && c <= '9') || c == '-';
}

class GitConfigReader {
 public:
  explicit GitConfigReader(std::string_view text) : text_(text) {
    if (text_.starts_with("\ufeff")) at_ = 3;
  }

  Status read(const std::function<Status(const GitSetting&)>& visit) {
    while (at_ < text_.size()) {
      const char c = next();
      if (c == '#' || c == ';') {
        skip_line();
      } else if (c == '[') {
        TRY(read_header());
      } else if (is_config_letter(c)) {
        setting_.begin = at_ - 1;
        TRY(read_setting(c));
        setting_.end = at_;
        TRY(visit(setting_));
      } else if (!is_config_space(c)) {
        return malformed();
      }
    }
    return {};
  }

 private:
  // CRLF reads as LF, and so does the end of the text, any number of times.
  char next() {
    if (at_ == text_.size()) return '\n';
    if (text_.substr(at_).starts_with("\r\n")) ++at_;
    return text_[at_++];
  }

  void skip_line() {
    while (next() != '\n') continue;
  }

  Error malformed() const {
    const auto line = 1 + std::ranges::count(text_.substr(0, at_ - 1), '\n');
    return {EINVAL, "line " + std::to_string(line) + " is not in git's config syntax"};
  }

  // [section], [section.subsection] or [section "subsection"]; git joins them all with dots.
  Status read_header() {
    header_.clear();
    char c = next();
    for (; is_config_key_part(c) || c == '.'; c = next()) header_ += c;
    header_ = to_lower(header_);
    if (is_config_space(c)) {
      while (c != '\n' && is_config_space(c)) c = next();
      if (c != '"') return malformed();
      TRY(read_subsection());
      c = next();
    }
    if (c != ']' || header_.empty()) return malformed();

    const size_t dot = header_.find('.');
    setting_.section = std::string_view(header_).substr(0, dot);
    setting_.subsection.reset();
    if (dot != std::string::npos) setting_.subsection = std::string_view(header_).substr(dot + 1);
    return {};
  }

  Status read_subsection() {
    header_ += '.';
    for (char c = next(); c != '"'; c = next()) {
      if (c == '\\') c = next();
      if (c == '\n') return malformed();
      header_ += c;
    }
    return {};
  }

  Status read_setting(char c) {
    name_.clear();
    for (; is_config_key_part(c); c = next()) name_ += c;
    name_ = to_lower(name_);
    setting_.name = name_;
    setting_.value.reset();
    while (c == ' ' || c == '\t') c = next();
    if (c == '\n') return {};
    if (c != '=') return malformed();
    TRY(read_value());
    setting_.value = value_;
    return {};
  }

  Status read_value() {
    value_.clear();
    bool quoted = false;
    size_t blanks = 0;  // they count only if more of the value follows
    for (char c = next(); c != '\n'; c = next()) {
      if (!quoted && is_config_space(c)) {
        if (!value_.empty()) ++blanks;
        continue;
      }
      if (!quoted && (c == '#' || c == ';')) {
        skip_line();
        break;
      }
      value_.append(std::exchange(blanks, 0), ' ');
      if (c == '"') {
        quoted = !quoted;
      } else if (c == '\\') {
        TRY(read_escape());
      } else {
        value_ += c;
      }
    }
    return quoted ? Status(malformed()) : Status();
  }

  Status read_escape() {
    constexpr std::string_view kLetters = "tbn\\\"";
    constexpr std::string_view kMeanings = "\t\b\n\\\"";
    const char c = next();
    if (c == '\n') return {};  // the value goes on in the next line
    const size_t known = kLetters.find(c);
    if (known == std::string_view::npos) return malformed();
    value_ += kMeanings[known];
    return {};
  }

  const std::string_view text_;
  size_t at_ = 0;
  std::string header_;
  std::string name_;
  std::string value_;
  GitSetting setting_;  // views of the three above
};

}  // namespace

std::string GitSetting::key() const {
  std::string key(section);
  if (subsection) key.append(".").append(*subsection);
  if (!key.empty()) key += '.';
  return key.append(name);
}

Status parse_git_config(std::string_view text,
                        const std::function<Status(const GitSetting&)>& visit) {
  if (text.size() > kMaxGitConfigSize) return Error{EFBIG, "it is larger than 1 MiB"};
  if (text.find('\0') != std::string_view::npos) return Error{EINVAL, "it holds a NUL byte"};
  return GitConfigReader(text).read(visit);
}

bool is_malformed_git_config(std::string text) {
  std::ranges::replace(text, '\0', '\1');  // to the syntax, any control byte is like another
  return parse_git_config(text, [](const GitSetting&) { return Status(); }).code() == EINVAL;
}

}  // namespace hermitfs
