#pragma once

// The kernel holds a notice about a name or about pages until the call that has their lock is
// answered, and no signal ends that wait. A daemon that was killed with a thread in it could never
// exit, and its mount would hang for good. So a helper process writes those notices.

#include <sys/uio.h>

#include <optional>
#include <span>
#include <string_view>

#include "base/process.h"

namespace hermitfs {

inline constexpr std::string_view kNoticeHelperFlag = "--notice-helper";

// While it exists, it takes the notices of the thread that made it. The first one starts the
// helper.
class NoticeHelper {
 public:
  NoticeHelper();
  NoticeHelper(const NoticeHelper&) = delete;
  NoticeHelper& operator=(const NoticeHelper&) = delete;
  ~NoticeHelper();

  // As writev(2) to the FUSE device, for any message and from any thread.
  static ssize_t write(int device, std::span<iovec> parts);

 private:
  Status start(int device);
  // What the helper's write returned, with a negated errno for a failure.
  Result<ssize_t> pass_on(int device, std::span<iovec> parts);

  UniqueFd socket_;
  std::optional<Process> process_;
};

// Reads notices from standard input, a packet socket, and answers each, until its end.
int run_notice_helper();

}  // namespace hermitfs
