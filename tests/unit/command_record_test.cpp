// What the sandbox keeps of a command: the spool, and the records on its disk.

#include "agent/command_record.h"

#include <gtest/gtest.h>

#include <random>

#include "workbench.h"

namespace hermitfs {
namespace {

// Each byte with its stream in front.
std::string read_spool_from(const OutputSpool& spool, uint64_t offset, size_t step) {
  std::string tagged;
  while (offset < spool.end()) {
    const OutputSpool::Slice slice = spool.read(offset, step);
    for (const char byte : slice.data) (tagged += static_cast<char>(slice.stream)) += byte;
    offset = slice.offset + slice.data.size();
  }
  return tagged;
}

TEST(OutputSpoolTest, ItGivesBackBothStreamsFromAnyOffsetThatIsKept) {
  std::mt19937 random(1);
  OutputSpool spool;
  std::string model;
  uint64_t confirmed = 0;
  for (int round = 0; round < 200; ++round) {
    const auto stream = static_cast<OutputStream>(random() % 2);
    const std::string data(random() % (round % 10 == 0 ? 20000 : 20), static_cast<char>(round));
    spool.append(stream, data);
    for (const char byte : data) (model += static_cast<char>(stream)) += byte;
    confirmed += random() % (spool.end() - confirmed + 1);
    spool.drop_before(confirmed);
    ASSERT_EQ(read_spool_from(spool, confirmed, 1 + random() % 5000), model.substr(2 * confirmed));
  }
  EXPECT_EQ(read_spool_from(*OutputSpool::load(spool.save()), confirmed, 99),
            model.substr(2 * confirmed));
}

TEST(OutputSpoolTest, TinyWritesFillItTooAndTrimmingSparesWhatIsNeeded) {
  OutputSpool spool;
  while (!spool.is_full()) spool.append(static_cast<OutputStream>(spool.end() % 2), "x");
  EXPECT_TRUE(OutputSpool::load(spool.save()));
  spool.trim_before(0);
  EXPECT_TRUE(spool.is_full());
  spool.trim_before(spool.end());
  EXPECT_FALSE(spool.is_full());
  EXPECT_EQ(spool.read(0, 1).offset, 1U);
}

TEST(CommandRecordTest, AnEndJoinsItsJobAndDamageGivesNoStatus) {
  const Workbench bench;
  const CommandRecord record(bench / "job-1");
  ASSERT_TRUE(record.begin_job({.id = 1, .command = {"echo", std::string(5000, 'x'), "y"}}, {}));
  EXPECT_FALSE(record.load().end);
  ASSERT_TRUE(record.save_end({.status = 7}));
  EXPECT_EQ(record.load().end->status, 7);
  EXPECT_EQ(record.load().job->command.back(), std::string(1020, 'x') + "...");
  const std::filesystem::path file = bench / "job-1.record";
  std::filesystem::resize_file(file, std::filesystem::file_size(file) - 1);
  EXPECT_FALSE(record.load().end);
}

TEST(CommandRecordTest, OnlyWhatHasEndedIsRemovedByAgeNumberAndSize) {
  const Workbench bench;
  const auto now = std::filesystem::file_time_type::clock::now();
  const auto add = [&](const std::string& name, std::chrono::seconds age, uint64_t size = 0) {
    bench.write(name + ".record");
    std::filesystem::resize_file(bench / (name + ".record"), size);
    std::filesystem::last_write_time(bench / (name + ".record"), now - age);
    return CommandRecord(bench / name);
  };
  const CommandRecord running = add("running", 30 * 24h);
  const UniqueFd listener = std::move(*running.listen());
  const CommandRecord old = add("old", 8 * 24h);
  const CommandRecord large = add("large", 1h, 200 << 20);
  const CommandRecord one_too_large = add("older", 2h, 200 << 20);
  remove_old_command_records(bench.root());
  EXPECT_TRUE(large.exists());
  EXPECT_FALSE(old.exists() || one_too_large.exists());

  for (int i = 0; i < 200; ++i) add(std::to_string(i), 1s);
  remove_old_command_records(bench.root());
  EXPECT_FALSE(large.exists());
  EXPECT_TRUE(running.exists());
  EXPECT_EQ(CommandRecord::list(bench.root(), "").size(), 201U);
}

}  // namespace
}  // namespace hermitfs
