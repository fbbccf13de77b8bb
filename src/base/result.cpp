#include "base/result.h"

#include <system_error>

namespace hermitfs {

Error Error::within(std::string_view context) const {
  return {code, std::string(context) + ": " + message};
}

Error os_error(std::string_view what, int code) {
  return Error{code, std::generic_category().message(code)}.within(what);
}

}  // namespace hermitfs
