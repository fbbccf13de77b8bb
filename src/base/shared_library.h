#pragma once

#include <dlfcn.h>

namespace hermitfs {

// A library that is loaded when it is first needed, and stays loaded.
class SharedLibrary {
 public:
  explicit SharedLibrary(const char* name)
      : handle_(::dlopen(name, RTLD_NOW | RTLD_LOCAL)), is_whole_(handle_ != nullptr) {}

  template <class Function>
  Function find(const char* name) {
    void* const found = handle_ != nullptr ? ::dlsym(handle_, name) : nullptr;
    is_whole_ &= found != nullptr;
    return reinterpret_cast<Function>(found);
  }

  // Whether it was loaded, and has had every function that was asked for.
  bool is_whole() const { return is_whole_; }

 private:
  void* handle_;
  bool is_whole_;
};

}  // namespace hermitfs

// Declares a member that points to the library's function of the same name.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define LIBRARY_FUNCTION(library, name) \
  decltype(&::name) name = library.find<decltype(&::name)>(#name)
// NOLINTEND(bugprone-macro-parentheses)
