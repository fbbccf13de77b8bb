#include "git/sandbox_repository.h"

#include <fcntl.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <deque>
#include <filesystem>

#include "base/io.h"
#include "base/text.h"
#include "tree/tree_walk.h"

namespace hermitfs::git {
namespace {

constexpr Clock::duration kGitDeadline = 1h;
constexpr uint64_t kMaxAdvertisement = 16 << 20;
constexpr uint64_t kMaxScriptOutput = 1 << 20;
constexpr size_t kMaxErrorsShown = 4096;
// Replies may be 16 times the size that an honest agent sends, and wait here in memory.
constexpr size_t kMaxPiecesAsked = 24;
constexpr uint64_t kFreeSpaceKept = uint64_t{256} << 20;
constexpr int kGitIsMissing = 127;

// Without GIT_DIR, git could find the repository of a folder above the root.
constexpr const char* kScriptPreamble = R"(
command -v git >/dev/null || exit 127
export GIT_DIR="$PWD/.git" GIT_WORK_TREE="$PWD" GIT_NO_LAZY_FETCH=1 LC_ALL=C
)";

// Hidden entries are put in ahead of read-tree, which would try to fetch any other missing content.
// All is tried on a copy of the index, which takes its place once the ref has moved.
constexpr const char* kUpdateScript = R"sh(
kind=$1 ref=$2 from=$3 to=$4 head=$5 promisor=$6
fail() { echo "$1" >&2; exit 1; }
common=$(git rev-parse --git-common-dir)
if [ -n "$promisor" ] && ! git config extensions.partialClone >/dev/null; then
  git config core.repositoryformatversion 1
  git config extensions.partialClone "$promisor"
  git config log.showRoot false
fi
for extension in promisor pack idx; do
  for file in "$stage"/objects/pack/*."$extension"; do
    [ -e "$file" ] || continue
    mv -f "$file" "$common/objects/pack/tmp_hermitfs"
    mv -f "$common/objects/pack/tmp_hermitfs" "$common/objects/pack/${file##*/}"
  done
done
if [ -s "$stage/shallow" ] || [ -s "$stage/deepened" ]; then
  { [ ! -e "$common/shallow" ] || cat "$common/shallow"; cat "$stage/shallow"; } | sort -u |
    while read -r id; do grep -qx "$id" "$stage/deepened" || echo "$id"; done >"$common/shallow.new"
  mv -f "$common/shallow.new" "$common/shallow"
  [ -s "$common/shallow" ] || rm "$common/shallow"
fi

[ -n "$ref" ] || exit 0
[ -n "$to" ] || exec git update-ref -d "$ref" "$from"
[ "$kind" != ref ] || exec git update-ref -m "hermitfs: from the host" "$ref" "$to" "$from"

own=$(git rev-parse --git-dir)
for name in MERGE_HEAD CHERRY_PICK_HEAD rebase-merge rebase-apply; do
  [ ! -e "$own/$name" ] || fail "a merge or a rebase is under way"
done
(set -C; : >"$own/index.lock") 2>/dev/null || fail "another git is using the index"
trap 'rm -f "$own/index.lock"' EXIT
trap 'exit 1' HUP INT TERM
[ "$(git rev-parse -q --verify HEAD || :)" = "$head" ] || fail "HEAD has just moved"
old=${head:-$(git hash-object -t tree /dev/null)}
export GIT_INDEX_FILE="$stage/index"
[ ! -e "$own/index" ] || cp -p "$own/index" "$GIT_INDEX_FILE"
git update-index -z --index-info <"$stage/hidden-entries"
git update-index -z --skip-worktree --stdin <"$stage/hidden-paths"
git update-index -q --refresh || :
if [ "$kind" = index ]; then
  git read-tree -m -i "$old" "$to"
elif ! git read-tree -m -u "$old" "$to"; then
  git read-tree -m -i "$old" "$to" 2>/dev/null
  git update-index -q --refresh || :
  git diff-tree -r --name-only "$old" "$to" >"$stage/changed"
  if git diff-files --name-only | grep -qFxf "$stage/changed"; then exit 1; fi
fi
cp -p "$GIT_INDEX_FILE" "$own/index.lock"
git update-ref --no-deref -m "hermitfs: from the host" "$ref" "$to" "$from"
[ "$ref" = HEAD ] || git symbolic-ref HEAD "$ref"
mv -f "$own/index.lock" "$own/index"
trap - EXIT
)sh";

}  // namespace

Status SandboxRepository::begin_stage(bool for_publishing) {
  connection_ = TRY(link_.connect());
  return link_.send(msg::BeginGitStage{.for_publishing = for_publishing}, [](auto) {},
                    {.connection = connection_});
}

Status SandboxRepository::send_text(const std::string& path, std::string_view text) {
  msg::WriteGitFile piece{.path = TRY(RelPath::parse(path))};
  do {
    piece.data = text.substr(0, kPieceSize);
    text.remove_prefix(piece.data.size());
    TRY(link_.send(piece, [](auto) {}, {.connection = connection_, .bulk = true}));
  } while (!text.empty());
  return {};
}

Status SandboxRepository::send_store_file(const std::string& path, const std::string& name_there) {
  const std::string whole = store_.path() + '/' + path;
  const UniqueFd file = TRY(own_fd(::open(whole.c_str(), O_RDONLY | O_CLOEXEC), printable(whole)));
  for (uint64_t offset = 0;; offset += kPieceSize) {
    const std::string piece = TRY(read_at(file.get(), offset, kPieceSize));
    TRY(send_text(name_there, piece));
    if (piece.size() < kPieceSize) return {};
  }
}

// A .promisor file tells git that what the pack's trees name may be missing on purpose.
Status SandboxRepository::send_packs(const std::vector<std::string>& packs, bool partial) {
  for (const std::string& pack : packs) {
    for (const char* extension : {".pack", ".idx"})
      TRY(send_store_file(pack + extension, pack + extension));
    if (partial) TRY(send_text(pack + ".promisor", ""));
  }
  return {};
}

Result<UniqueFd> SandboxRepository::run(const std::string& script,
                                        std::vector<std::string> arguments, uint64_t limit) {
  const msg::RunGitScript request{.script = kScriptPreamble + script,
                                  .arguments = std::move(arguments)};
  const msg::GitScriptResult result =
      TRY(link_.start(request, {.connection = connection_, .deadline = kGitDeadline}).take());
  if (result.status == kGitIsMissing)
    return Error{ENOSYS, "git is not installed in the sandbox; install it there"};
  if (result.status != 0) {
    const auto lines = split_records(std::string_view(result.errors).substr(0, kMaxErrorsShown));
    return Error{EIO, "git in the sandbox: " + printable(fmt::to_string(fmt::join(lines, "; ")))};
  }
  std::error_code unknown;
  const uint64_t room = std::filesystem::space(store_.path(), unknown).available;
  if (result.output_size > limit)
    return Error{EFBIG, fmt::format("git in the sandbox sent over {} MiB", limit >> 20)};
  // It is on the disk twice while it is indexed.
  if (result.output_size > kMaxScriptOutput &&
      result.output_size > (room - std::min(room, kFreeSpaceKept)) / 2)
    return os_error("the sandbox's commits would fill the disk", ENOSPC);

  UniqueFd file = TRY(store_.temporary_file());
  std::deque<Future<std::string>> pieces = {ready_future<std::string>(result.output)};
  for (uint64_t offset = 0, asked = kPieceSize; offset < result.output_size; offset += kPieceSize) {
    for (; asked < result.output_size && pieces.size() < kMaxPiecesAsked; asked += kPieceSize) {
      Permit credit = TRY(link_.reserve(kPieceSize));
      pieces.push_back(
          link_.start(msg::ReadGitOutput{.offset = asked}, {std::move(credit), connection_}));
    }
    const std::string piece = TRY(pieces.front().take());
    pieces.pop_front();
    if (piece.size() != std::min<uint64_t>(kPieceSize, result.output_size - offset))
      return Error{EPROTO, "the sandbox sent a piece of the wrong size"};
    TRY(write_at(file.get(), offset, piece));
  }
  return file;
}

Result<bool> SandboxRepository::publish(const std::string& config, const std::string& excludes,
                                        const Checkout& checkout, bool partial) {
  TRY(begin_stage(true));
  std::vector<std::string> packs;
  for (const std::filesystem::path& file : list_folder(store_.path() + "/objects/pack"))
    if (file.extension() == ".idx") packs.push_back("objects/pack/" + file.stem().native());
  TRY(send_packs(packs, partial));

  if (const Id head = store_.tips.id_of("HEAD"); !head.empty()) {
    constexpr const char* kIndex = "hermitfs-index";
    const std::string index = store_.path() + '/' + kIndex;
    ::unlink((index + ".lock").c_str());
    TRY(store_.repository().run({"read-tree", head}, {.index = index}));
    if (!checkout.hidden.empty())
      TRY(store_.repository().run({"update-index", "-z", "--skip-worktree", "--stdin"},
                                  {.input = checkout.hidden_paths(), .index = index}));
    TRY(send_store_file(kIndex, "index"));
    ::unlink(index.c_str());
  }
  if (!store_.shallow.empty()) TRY(send_text("shallow", join_records(store_.shallow)));
  // Git finds the stash through its log.
  if (const Id stash = store_.tips.id_of("refs/stash"); !stash.empty())
    TRY(send_text("logs/refs/stash", fmt::format("{} {} hermitfs <> 1 +0000\trestored\n",
                                                 std::string(stash.size(), '0'), stash)));
  TRY(send_text("packed-refs", store_.tips.packed_refs()));
  TRY(send_text("info/exclude", excludes));
  TRY(send_text("config", config));
  TRY(send_text("HEAD", store_.tips.head_file()));
  return link_.call(msg::PublishGitStage{}, {.connection = connection_, .deadline = kGitDeadline});
}

Result<Advertisement> SandboxRepository::advertise() {
  TRY(begin_stage(false));
  const UniqueFd file = TRY(run(R"(
[ -e .git ] || { echo "the workspace has no repository" >&2; exit 1; }
git upload-pack --stateless-rpc --advertise-refs "$GIT_DIR"
git symbolic-ref -q HEAD || :)",
                                {}, kMaxAdvertisement));
  return parse_advertisement(TRY(read_all(file.get(), kMaxAdvertisement)));
}

Result<Tips> SandboxRepository::list() { return TRY(advertise()).tips; }

// Plain `git fetch` cannot do this: its strict mode refuses a tree that names a file which stayed
// home. So the request is written here, and index-pack and rev-list do the checks.
Status SandboxRepository::receive_pack(const Ids& wanted, const Advertisement& advertised,
                                       uint64_t limit) {
  std::string request;
  for (const Id& id : wanted)
    request += pkt_line("want " + id + (request.empty() ? " ofs-delta no-progress" : ""));
  for (const Id& id : store_.shallow) request += pkt_line("shallow " + id);
  request += "0000";
  for (const Ids& ids : {store_.tips.all_ids(), store_.state.sent})
    for (const Id& id : ids) request += pkt_line("have " + id);
  request += pkt_line("done");

  TRY(begin_stage(false));
  TRY(send_text("request", request));
  const UniqueFd file =
      TRY(run(R"(exec git upload-pack --stateless-rpc "$GIT_DIR" <"$stage/request")", {}, limit));
  const std::string start = TRY(read_at(file.get(), 0, 2 * request.size()));
  std::string_view rest = start;
  while (take_pkt_line(rest)) continue;  // ACK or NAK
  ::lseek(file.get(), static_cast<off_t>(start.size() - rest.size()), SEEK_SET);

  // The sandbox cannot make a commit shallow that the store has whole.
  const std::set<Id> old = TRY(store_.repository().existing(advertised.shallow));
  TRY(store_.repository()
          .run({"index-pack", "--stdin", "--fsck-objects"}, {.input_fd = file.get()})
          .within("the sandbox's commits were refused"));
  for (const Id& id : TRY(store_.repository().existing(advertised.shallow)))
    if (!old.contains(id)) store_.shallow.insert(id);
  return store_.save();
}

Status SandboxRepository::receive_checked(const Advertisement& advertised, uint64_t limit) {
  Ids revisions = advertised.tips.all_ids();
  const std::set<Id> present = TRY(store_.repository().existing(revisions));
  Ids wanted = revisions;
  std::erase_if(wanted, [&](const Id& id) { return present.contains(id); });
  if (!wanted.empty()) TRY(receive_pack(wanted, advertised, limit));

  for (const Ids& ids : {store_.tips.all_ids(), store_.state.sent})
    for (const Id& id : ids) revisions.push_back('^' + id);
  const Ids missing = TRY(store_.repository()
                              .rev_list({"--objects", "--quiet", "--missing=print"}, revisions)
                              .within("the sandbox's commits were refused"));
  if (!missing.empty())
    return Error{EPROTO, "the sandbox's commits were refused: it did not send the object " +
                             printable(missing.front().substr(1))};
  return {};
}

Status SandboxRepository::fetch(uint64_t limit) {
  const Advertisement advertised = TRY(advertise());
  TRY(store_.initialize(advertised.object_format));
  if (advertised.tips == store_.tips) return {};
  // Git finds some faults only once the pack is in place, where the next fetch would trust it.
  const std::string folder = store_.path() + "/objects/pack";
  const std::vector<std::filesystem::path> listed = list_folder(folder);
  if (const Status received = receive_checked(advertised, limit); !received) {
    const std::set<std::filesystem::path> earlier(listed.begin(), listed.end());
    for (const std::filesystem::path& file : list_folder(folder))
      if (!earlier.contains(file)) ::unlink(file.c_str());
    return received;
  }
  store_.tips = advertised.tips;
  return store_.save();
}

Status SandboxRepository::check_out(const std::vector<std::string>& paths) {
  if (paths.empty()) return {};
  TRY(begin_stage(false));
  TRY(send_text("paths", join_records(paths, '\0')));
  TRY(run(R"(
git update-index -z --no-skip-worktree --stdin <"$stage/paths"
git checkout-index -u -z --stdin <"$stage/paths")",
          {}, kMaxScriptOutput));
  return {};
}

Status SandboxRepository::update(const Update& update) {
  const bool partial = update.shipment.partial || update.checkout.partial;
  TRY(begin_stage(false));
  TRY(send_packs(update.shipment.packs, partial));
  TRY(send_text("shallow", join_records(update.shipment.shallow)));
  TRY(send_text("deepened", join_records(update.deepened)));
  TRY(send_text("hidden-paths", update.checkout.hidden_paths()));
  TRY(send_text("hidden-entries", update.checkout.hidden_entries()));
  constexpr std::array kKinds = {"ref", "index", "files"};
  TRY(run(kUpdateScript,
          {kKinds.at(static_cast<size_t>(update.kind)), update.ref, update.from, update.to,
           update.head, partial ? kPromisorName : ""},
          kMaxScriptOutput));
  return {};
}

}  // namespace hermitfs::git
