#pragma once

// `doctor --live`: the promises that depend on a provider, tried on the real thing.

#include "base/progress_sink.h"
#include "doctor_report.h"
#include "sandbox/settings.h"

namespace hermitfs {

// What the user must agree to first.
std::string live_trial_question(const Settings& settings);

// Makes a throwaway sandbox like the one that `settings` describe, tries each feature in it, and
// removes it. An InterruptScope ends the trial early, but never the removal, so it must not be open
// around this call: `interrupted` stands for it.
void run_live_trial(const Settings& settings, const std::function<bool()>& interrupted,
                    ProgressSink& progress_sink, DoctorReport& report);

}  // namespace hermitfs
