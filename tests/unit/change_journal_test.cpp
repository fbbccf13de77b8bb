#include "remotefs/change_journal.h"

#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>

#include "base/io.h"
#include "remotefs/write_behind.h"
#include "workbench.h"

namespace hermitfs {
namespace {

class ChangeJournalTest : public testing::Test {
 protected:
  static constexpr FileId kRoot{0, 2, 3};

  ChangeJournal open(const FileId& root = kRoot) const {
    return std::move(*ChangeJournal::open(folder_, root));
  }

  static uint64_t add(ChangeJournal& journal, std::string data, uint64_t after = 0) {
    msg::Deferred change{.target = {after}, .file_op = msg::FileOp{.data = std::move(data)}};
    EXPECT_TRUE(journal.add(change));
    return change.serial;
  }

  static std::string data_of(const ChangeJournal& journal) {
    std::string all;
    for (const msg::Deferred& change : journal.changes()) all += change.file_op->data;
    return all;
  }

  void store(const std::string& bytes) const { std::ofstream(path_, std::ios::binary) << bytes; }

  Workbench bench_;
  const std::string folder_ = bench_.root().string();
  const std::string path_ = folder_ + "/write-behind.journal";
};

TEST_F(ChangeJournalTest, KeepsWhatIsUnansweredOrRefusedWithAllThatItNeeds) {
  const msg::Seen left{.id = {0, 7}};
  uint64_t last = 0;
  {
    ChangeJournal journal = open();
    EXPECT_EQ(ChangeJournal::open(folder_, kRoot).code(), EWOULDBLOCK);
    const uint64_t made = add(journal, "a");
    const uint64_t refused = add(journal, "b", made);
    last = add(journal, "c", refused);
    journal.answer(made, {.left = left});
    journal.answer(refused, {ENOSPC});
  }
  ChangeJournal journal = open();
  EXPECT_EQ(std::tuple(data_of(journal), journal.refused()), std::tuple("bc", 1));
  journal.answer(last, {kNeedsRefused});
  ASSERT_TRUE(journal.renew_refused());
  const std::vector<msg::Deferred> renewed = journal.changes();
  EXPECT_EQ(journal.outstanding(), 2);
  EXPECT_GT(renewed[0].serial, last);
  EXPECT_EQ(renewed[0].target.seen->id, left.id);
  EXPECT_EQ(renewed[1].target.left_by, renewed[0].serial);
}

TEST_F(ChangeJournalTest, ACutTailIsDroppedAndDamageIsSetAside) {
  size_t first_end = 0;
  {
    ChangeJournal journal = open();
    add(journal, "a");
    first_end = std::filesystem::file_size(path_);
    add(journal, "b");
  }
  const std::string whole = *read_file(path_, 4096);
  for (size_t at = first_end; at < whole.size(); at += 7) {
    for (const bool flipped : {false, true}) {
      std::string bytes = flipped ? whole : whole.substr(0, at);
      if (flipped) bytes[at] ^= 1;
      store(bytes);
      const ChangeJournal journal = open();
      EXPECT_EQ(std::tuple(data_of(journal), !journal.damage().empty()), std::tuple("a", flipped));
    }
  }
}

TEST_F(ChangeJournalTest, DeliversNothingToAnotherRootUnasked) {
  {
    ChangeJournal journal = open();
    add(journal, "a");
  }
  ChangeJournal journal = open({0, 9});
  EXPECT_EQ(std::tuple(journal.outstanding(), journal.refused()), std::tuple(0, 1));
  EXPECT_TRUE(ChangeJournal::holds_changes(folder_));
  ASSERT_TRUE(journal.discard_refused());
  EXPECT_FALSE(ChangeJournal::holds_changes(folder_));
}

TEST_F(ChangeJournalTest, StaysBoundedThoughItNeverEmpties) {
  ChangeJournal journal = open();
  const std::string piece(kPieceSize, 'x');
  uint64_t previous = add(journal, piece);
  for (int i = 0; i < 300; ++i) journal.answer(std::exchange(previous, add(journal, piece)), {});
  EXPECT_LT(std::filesystem::file_size(path_), 33 << 20);
  journal.answer(previous, {});
  EXPECT_LT(std::filesystem::file_size(path_), 200);
}

TEST(LockNames, AreToldFromNamesThatOnlyContainTheLetters) {
  for (const char* name :
       {"index.lock", "LOCK", ".~lock.a.odt#", ".#notes", ".a.swp", "db-journal"})
    EXPECT_TRUE(is_lock_name(name)) << name;
  for (const char* name : {"block.h", "clock.c", "spinlock.h", "journal.md", "rapid"})
    EXPECT_FALSE(is_lock_name(name)) << name;
}

}  // namespace
}  // namespace hermitfs
