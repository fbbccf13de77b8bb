#pragma once

#include "agent_thread.h"
#include "wire/link.h"

namespace hermitfs {

// An agent that greets properly, and then says whatever its script does.
class ScriptedAgent {
 public:
  using Script = std::function<void(ScriptedAgent&, const Frame& request)>;

  static Dialer dialer(const Script& script) {
    return [script](const std::stop_token&) -> Result<std::unique_ptr<Channel>> {
      return std::make_unique<ThreadChannel>(
          [script](int socket) { ScriptedAgent(socket).run(script); });
    };
  }

  // Each is false once the host has hung up.
  bool send_bytes(std::string_view bytes) const {
    return static_cast<bool>(write_all(socket_, bytes));
  }
  bool send(const FrameHeader& header, const FrameBody& body) const {
    FrameWriter writer;
    writer.push(header, body);
    return static_cast<bool>(writer.flush(socket_));
  }
  template <class Reply>
  bool reply(uint64_t id, const Reply& reply) const {
    return send({.kind = Frame::Kind::kReply, .id = id}, FrameBody::pack(encode(reply), true));
  }
  template <class Event>
  bool emit(const Event& event) const {
    return send({Frame::Kind::kEvent, Event::kMethod}, FrameBody::pack(encode(event), true));
  }

 private:
  explicit ScriptedAgent(int socket) : socket_(socket) {}

  void run(const Script& script) {
    send_bytes(kAgentMarker);
    for (FrameReader reader; reader.fill(socket_);) {
      for (auto frame = reader.next(); frame && *frame; frame = reader.next()) {
        const Frame& request = **frame;
        if (request.method == msg::Goodbye::kMethod) return;
        if (request.method == msg::Hello::kMethod)
          reply(request.id,
                msg::Welcome{RootInfo{"/sandbox", {.id = {0, 1}, .mode = S_IFDIR | 0755}}});
        else
          script(*this, request);
      }
    }
  }

  int socket_;
};

}  // namespace hermitfs
