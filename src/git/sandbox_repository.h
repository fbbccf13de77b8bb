#pragma once

#include <string>
#include <vector>

#include "git/outbound.h"
#include "git/pkt_line.h"
#include "git/store.h"
#include "wire/link.h"

namespace hermitfs::git {

// The repository at the sandbox's root, over the link. The agent has one stage, so the caller must
// hold the Store open for as long as it uses this.
class SandboxRepository {
 public:
  // A change to one ref. Ids are the sandbox's.
  struct Update {
    // What becomes of HEAD and the checkout.
    enum class Kind {
      kRefOnly,
      kIndex,  // HEAD names the ref from now on, and the index follows
      kFiles,  // so do the files, unless they are there already
    };
    Kind kind = Kind::kRefOnly;
    std::string ref;  // "HEAD" detaches it; empty to send the shipment alone
    Id from;          // the update fails unless the ref is here; empty if it is new
    Id to;            // empty to delete it
    Id head;          // the commit that is checked out; empty if it is unborn
    Shipment shipment;
    Checkout checkout;
    Ids deepened;  // are shallow no longer
  };

  SandboxRepository(Link& link, Store& store) : link_(link), store_(store) {}

  // Makes the repository from all that the store has, in one rename. The sandbox needs no git for
  // it. False if there is one already.
  Result<bool> publish(const std::string& config, const std::string& excludes,
                       const Checkout& checkout, bool partial);

  // The rest runs the sandbox's git.

  // Its refs, as `git upload-pack` advertises them.
  Result<Tips> list();
  // Brings the store up to date. Every object is checked, and so is that none is missing. EFBIG
  // if that takes more than `limit` bytes.
  Status fetch(uint64_t limit);
  Status update(const Update& update);
  // Writes these hidden paths as the index has them, and has git look at them from then on.
  Status check_out(const std::vector<std::string>& paths);

 private:
  Result<Advertisement> advertise();
  Status receive_pack(const Ids& wanted, const Advertisement& advertised, uint64_t limit);
  Status receive_checked(const Advertisement& advertised, uint64_t limit);

  Status begin_stage(bool for_publishing);
  Status send_text(const std::string& path, std::string_view text);
  Status send_store_file(const std::string& path, const std::string& name_there);
  Status send_packs(const std::vector<std::string>& packs, bool partial);
  // A file with the script's stdout.
  Result<UniqueFd> run(const std::string& script, std::vector<std::string> arguments,
                       uint64_t limit);

  Link& link_;
  Store& store_;
  const Permit held_ = link_.hold();
  uint64_t connection_ = 0;  // of the current stage
};

}  // namespace hermitfs::git
