#pragma once

// What the user asked for, and the table of options that flags, `explain` and the registry's
// records all go through.

#include <any>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <typeindex>
#include <vector>

#include "base/clock.h"
#include "base/result.h"

namespace hermitfs {

struct BackendDescriptor;
const BackendDescriptor& default_backend();

enum class Mode { kRemote, kMirror };
inline std::string_view name_of(Mode mode) { return mode == Mode::kMirror ? "mirror" : "remote"; }

// A value, and where it came from.
template <class T>
struct Setting {
  T value{};
  std::string origin;  // a flag, a key of some configuration, ...; empty for the default

  bool given() const { return !origin.empty(); }
  void set(T chosen, std::string from) {
    value = std::move(chosen);
    origin = std::move(from);
  }
  // Sets it unless it is given already, as a configuration file yields to the flags.
  void suggest(T chosen, std::string from) {
    if (!given()) set(std::move(chosen), std::move(from));
  }
  const T& operator*() const { return value; }
  const T* operator->() const { return &value; }
};

struct Settings {
  using Text = Setting<std::string>;  // empty for unset
  using List = Setting<std::vector<std::string>>;
  using Duration = Setting<std::chrono::milliseconds>;

  const BackendDescriptor* backend = &default_backend();
  std::string backend_origin;
  Text name;             // NAME in SCHEME://NAME, or the host's address
  Text remote_dir;       // the workspace in the sandbox; a relative one is below the home
  Text workspace;        // on the host
  Text agent_workspace;  // on the host; only ever read
  Setting<Mode> mode;
  Setting<bool> read_only;
  Setting<bool> write_behind;
  Setting<bool> attach_only;  // someone else made the sandbox: never create, seed or remove it
  List environment;           // NAME=VALUE for every `exec`; never stored, and shown by name only
  Duration grace{std::chrono::hours(1)};        // how long a command outlives the connection
  Duration prune_idle{std::chrono::hours(24)};  // zero for never
  Duration prune_age{std::chrono::days(7)};     // likewise

  // A backend's own settings, in a struct that only that backend knows. Several can be present,
  // because flags are applied before SOURCE has chosen the backend.
  template <class Section>
  Section& section() {
    if constexpr (std::is_same_v<Section, Settings>)
      return *this;
    else
      return std::any_cast<Section&>(
          sections.try_emplace(typeid(Section), Section()).first->second);
  }
  template <class Section>
  const Section& section() const {
    if constexpr (std::is_same_v<Section, Settings>) {
      return *this;
    } else {
      static const Section kDefaults{};
      const auto found = sections.find(typeid(Section));
      return found == sections.end() ? kDefaults : std::any_cast<const Section&>(found->second);
    }
  }
  std::map<std::type_index, std::any> sections;

  // SOURCE in its canonical spelling, which names this sandbox in the registry and in messages.
  std::string source() const;
};

// Each type of setting, from a flag's text and back. A list grows by the text.
Status parse_value(std::string& value, const std::string& text);
Status parse_value(std::vector<std::string>& values, const std::string& text);
Status parse_value(bool& value, const std::string& text);
Status parse_value(Mode& value, const std::string& text);
Status parse_value(std::chrono::milliseconds& value, const std::string& text);
std::vector<std::string> format_value(const std::string& value);
std::vector<std::string> format_value(const std::vector<std::string>& values);
std::vector<std::string> format_value(bool value);
std::vector<std::string> format_value(Mode value);
std::vector<std::string> format_value(std::chrono::milliseconds value);

struct Option {
  enum class Kind {
    kSwitch,  // --NAME and --no-NAME; its text is "true" or "false"
    kValue,
    kList,  // may be repeated
  };
  // What becomes of the value after the mount that gave it.
  enum class Persistence {
    kAlias,       // nothing: it is another way to give a part of SOURCE, or another option
    kPerMount,    // each mount gives its own
    kConnection,  // likewise, but `recreate` and `prune` connect with the latest mount's
    // For the rest, a later mount that leaves it out gets the recorded value. If it gives another:
    kSticky,     // that replaces it
    kCreation,   // it gets a notice, and the recorded value
    kFixed,      // it is refused
    kFixedFile,  // it is refused, and so it is if the content of that file has changed
  };

  // `member` belongs to Settings, or to one of its sections.
  template <class Section, class Value>
  Option(std::string flag, std::string value_name, Setting<Value> Section::*member,
         Persistence lasting, std::string help_text, char letter = '\0')
      : name(std::move(flag)),
        placeholder(std::move(value_name)),
        help(std::move(help_text)),
        short_name(letter),
        persistence(lasting) {
    if (std::is_same_v<Value, bool>) kind = Kind::kSwitch;
    if (std::is_same_v<Value, std::vector<std::string>>) kind = Kind::kList;
    apply = [member](Settings& settings, const std::string& text, const std::string& origin) {
      Setting<Value>& setting = settings.section<Section>().*member;
      setting.origin = origin;
      const Status parsed = parse_value(setting.value, text);
      return parsed ? parsed : parsed.error().within(origin);
    };
    read = [member](const Settings& settings) {
      const Setting<Value>& setting = settings.section<Section>().*member;
      return Settings::List{format_value(*setting), setting.origin};
    };
    copy = [member](const Settings& from, Settings& to) {
      to.section<Section>().*member = from.section<Section>().*member;
    };
  }

  std::string name;         // the flag, without its dashes
  std::string placeholder;  // DIR, DURATION, ...
  std::string help;         // empty for a flag that another backend has too, and describes
  char short_name;
  Persistence persistence;
  Kind kind = Kind::kValue;
  std::function<Status(Settings&, const std::string& text, const std::string& origin)> apply;
  // The texts that would give the present value, and its origin.
  std::function<Settings::List(const Settings&)> read;
  std::function<void(const Settings& from, Settings& to)> copy;
};

const std::vector<Option>& common_options();
// The common options that apply to `backend`, and then its own.
std::vector<Option> options_of(const BackendDescriptor& backend);

// "90s", "1h30m", "7d"; "0" needs no unit.
Result<std::chrono::milliseconds> parse_duration(const std::string& text);
std::string format_duration(std::chrono::milliseconds duration);

}  // namespace hermitfs
