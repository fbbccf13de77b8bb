#pragma once

// How a callback runs its work and answers the kernel.

#include <spdlog/spdlog.h>

#include <exception>
#include <initializer_list>
#include <string>

#include "fs/callbacks.h"
#include "fs/caller.h"
#include "fs/event_relay.h"

namespace hermitfs {

using Folders = std::initializer_list<NodeId>;  // in which a call looks for names

// A call that is merely slow is not failed over a signal.
inline constexpr auto kUninterruptedTime = 300ms;

inline Filesystem& filesystem_of(fuse_req_t request) {
  return *static_cast<CallbackData*>(fuse_req_userdata(request))->filesystem;
}

inline EventRelay& events_of(fuse_req_t request) {
  return *static_cast<CallbackData*>(fuse_req_userdata(request))->events;
}

inline pid_t caller_of(fuse_req_t request) { return fuse_req_ctx(request)->pid; }

template <class T>
T* held_by(const fuse_file_info* info) {
  return reinterpret_cast<T*>(info->fh);  // NOLINT(performance-no-int-to-ptr)
}

// Runs `work`, and answers with its error or has `reply` answer with its value.
template <class Work, class Reply>
void answer(fuse_req_t request, const Work& work, const Reply& reply, Folders folders = {}) {
  Filesystem& filesystem = filesystem_of(request);
  auto result = [&]() -> decltype(work(filesystem)) {
    const StaleRetries::Request served(filesystem.retries(), caller_of(request));
    const InterruptScope scope([request, started = Clock::now()] {
      return Clock::now() - started > kUninterruptedTime && is_told_to_stop(caller_of(request));
    });
    try {
      return work(filesystem);
    } catch (const std::exception& error) {
      spdlog::error("a filesystem call failed: {}", error.what());
      return Error{EIO, error.what()};
    }
  }();
  if (result) return reply(filesystem, *result);
  if (result.code() != ENOENT) spdlog::debug("a call failed: {}", result.error().message);
  fuse_reply_err(request, filesystem.errno_for(result.code(), caller_of(request), folders));
}

template <class Work>
void answer_status(fuse_req_t request, const Work& work, Folders folders = {}) {
  answer(
      request, work, [request](Filesystem&, Done) { fuse_reply_err(request, 0); }, folders);
}

template <class Work>
void answer_data(fuse_req_t request, const Work& work) {
  answer(request, work, [request](Filesystem&, const std::string& data) {
    fuse_reply_buf(request, data.data(), data.size());
  });
}

}  // namespace hermitfs
