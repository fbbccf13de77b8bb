#pragma once

#include <cerrno>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <variant>

namespace hermitfs {

struct Error {
  int code = EIO;       // errno
  std::string message;  // a whole sentence for a person: the cause, and the way out if there is one

  // The same error, with "`context`: " in front.
  Error within(std::string_view context) const;
};

// "`what`: <the text for `code`>".
Error os_error(std::string_view what, int code = errno);

// The value of an operation that has none.
struct Done {};

template <class T>
class [[nodiscard]] Result {
 public:
  Result() requires std::is_same_v<T, Done> : state_(Done{}) {}
  template <class U = T>
  requires std::is_convertible_v<U, T> Result(U&& value)
      : state_(std::in_place_index<0>, std::forward<U>(value)) {}
  Result(Error error) : state_(std::in_place_index<1>, std::move(error)) {}

  explicit operator bool() const { return state_.index() == 0; }
  T& operator*() { return std::get<0>(state_); }
  const T& operator*() const { return std::get<0>(state_); }
  T* operator->() { return &**this; }
  const T* operator->() const { return &**this; }
  const Error& error() const { return std::get<1>(state_); }
  // 0 for a success.
  int code() const { return *this ? 0 : error().code; }
  T value_or(T otherwise) const { return *this ? **this : otherwise; }
  // The same result, with `context` in front of an error's message.
  Result within(std::string_view context) && {
    return *this ? std::move(*this) : error().within(context);
  }

 private:
  std::variant<T, Error> state_;
};

// `return {};` is a success.
using Status = Result<Done>;

// For a system call that returns a negative number when it fails.
inline Status check_call(long returned, std::string_view what) {
  return returned < 0 ? Status(os_error(what)) : Status();
}

}  // namespace hermitfs

// The value of a Result, or an early return of its error.
#define TRY(...)                      \
  ({                                  \
    auto tried = (__VA_ARGS__);       \
    if (!tried) return tried.error(); \
    std::move(*tried);                \
  })
