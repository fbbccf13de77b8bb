#pragma once

#include <sys/socket.h>

#include <csignal>
#include <thread>

#include "agent/rescue_service.h"
#include "agent/seed_service.h"
#include "remote/seed.h"
#include "workbench.h"

namespace hermitfs {

// A workspace in host/, and a Link to a real agent on a thread, whose root is box/root.
class SeedFixture : public testing::Test {
 protected:
  using Listing = Workbench::Listing;

  class AgentThread final : public Channel {
   public:
    explicit AgentThread(const std::string& state_folder) {
      int ends[2];
      ::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends);
      socket_ = UniqueFd(ends[0]);
      thread_ = std::jthread([state_folder, socket = UniqueFd(ends[1])] {
        Agent agent(socket.get(), socket.get(), state_folder);
        agent.add<SeedService>();
        agent.add<RescueService>();
        agent.run();
      });
      std::string marker(kAgentMarker.size(), '\0');
      ::recv(socket_.get(), marker.data(), marker.size(), MSG_WAITALL);
    }
    int read_fd() const override { return socket_.get(); }
    int write_fd() const override { return socket_.get(); }

   private:
    std::jthread thread_;  // first, so that it is joined once the socket has closed
    UniqueFd socket_;
  };

  SeedFixture() {
    std::signal(SIGPIPE, SIG_IGN);
    std::filesystem::create_directory(bench_ / "host");
  }
  ~SeedFixture() override {
    link_.reset();
    ::umask(umask_);
  }

  Link& link() {
    if (link_) return *link_;
    const auto dial = [this](const std::stop_token&) -> Result<std::unique_ptr<Channel>> {
      return std::make_unique<AgentThread>(bench_.root());
    };
    link_.emplace(LinkOptions{.dial = dial, .mount_key = "test", .root = bench_ / "box/root"});
    EXPECT_TRUE(link_->open());
    return *link_;
  }

  SeedReport seed_or_fail() {
    auto report = seed(link(), options_);
    EXPECT_TRUE(report) << report.error().message;
    return report ? *report : SeedReport{};
  }

  // Incompressible, and the same every time.
  static std::string noise(size_t size) {
    std::string bytes(size, '\0');
    uint32_t state = 1;
    for (char& byte : bytes) byte = static_cast<char>((state = state * 1664525 + 1013904223) >> 24);
    return bytes;
  }

  const mode_t umask_ = ::umask(022);  // the agent sets the whole process's
  Workbench bench_;
  SeedOptions options_{.workspace = bench_ / "host", .manifest_path = bench_ / "manifest"};
  std::optional<Link> link_;
};

}  // namespace hermitfs
