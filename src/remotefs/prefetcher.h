#pragma once

#include <optional>
#include <vector>

#include "base/worker.h"
#include "remotefs/lister.h"

namespace hermitfs {

// Fetches small files ahead of a reader, in the order of a depth-first walk from the last file that
// the reader had to wait for. Its lead grows only as the reader uses what was fetched. The calls
// want the image's lock held.
class Prefetcher {
 public:
  static constexpr size_t kFirstLead = 1 << 20;
  static constexpr size_t kLongestLead = 8 << 20;

  Prefetcher(SandboxImage& image, Lister& lister) : image_(image), lister_(lister) {}

  void missed(const RelPath& path);
  void used(size_t bytes);

 private:
  struct Wanted {
    RelPath path;
    Attr attr;
  };

  void start();
  void run();
  std::vector<Wanted> gather(Lister::Lock& lock);
  // Moves the cursor on, and returns what it then points at. Nothing if it only changed folders.
  std::optional<Wanted> step(Lister::Lock& lock);
  bool is_needed(const Attr& attr) const;
  void fetch(Lister::Lock& lock, std::vector<Wanted> batch);

  SandboxImage& image_;
  Lister& lister_;

  RelPath origin_;
  // The walk goes on in `folder_`, after the name `after_`.
  RelPath folder_;
  std::string after_;
  bool wrapped_ = false;  // it reached the end of the tree, and went on from the start
  bool finished_ = true;
  size_t lead_ = 0;
  size_t ahead_ = 0;  // fetched and not used
  bool running_ = false;
  Worker worker_;
};

}  // namespace hermitfs
