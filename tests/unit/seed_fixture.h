#pragma once

#include "agent/services.h"
#include "agent_thread.h"
#include "history/history.h"
#include "remotesync/seed.h"
#include "workbench.h"

namespace hermitfs {

// A workspace in host/, and a Link to a real agent on a thread, whose root is box/root.
class SeedFixture : public testing::Test {
 protected:
  using Listing = Workbench::Listing;

  SeedFixture() { std::filesystem::create_directory(bench_ / "host"); }

  Link& link() {
    if (link_) return *link_;
    const auto dial = [this](const std::stop_token&) -> Result<std::unique_ptr<Channel>> {
      return start_agent<make_seed_service, make_rescue_service>(bench_.root());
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

  UsualUmask umask_;
  Workbench bench_;
  const std::unique_ptr<history::History> history_ =
      std::move(*history::History::open_or_create(bench_ / "history", 1 << 30, {}));
  SeedOptions options_{.workspace = bench_ / "host", .history = history_.get()};
  std::optional<Link> link_;
};

}  // namespace hermitfs
