#pragma once

#include "history/mirror_recorder.h"
#include "sync/engine.h"
#include "workbench.h"

namespace hermitfs {

// An engine for a bench's host/, with its history.
struct RecordedMirror {
  RecordedMirror(const Workbench& bench, sync::Peer& peer, uint64_t quota,
                 sync::EngineOptions options = {}) {
    options.host = *PinnedTree::pin(bench / "host");
    options.state_folder = bench / "state";
    history = std::move(*history::History::open_or_create(bench / "history", quota, {}));
    recorder = std::move(*history::MirrorRecorder::create(*history, {.workspace = options.host}));
    engine = std::move(*sync::Engine::open(std::move(options), peer, *recorder));
  }

  std::unique_ptr<history::History> history;
  std::unique_ptr<history::MirrorRecorder> recorder;
  std::unique_ptr<sync::Engine> engine;
};

}  // namespace hermitfs
