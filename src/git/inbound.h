#pragma once

// The sandbox's commits on their way from the store into one of the user's repositories.

#include <string>
#include <vector>

#include "git/store.h"

namespace hermitfs::git {

// Copies all that `tip`, one of the store's, needs into `target`, and changes no ref there. Returns
// its id in `target`: a subfolder's commits are written anew, onto the whole tree.
Result<Id> copy_commits(Store& store, const Repository& target, const Id& tip);

// `tips` as the remote helper lists them, in the host's ids. A subfolder's new commits have none
// until they are copied, so for a fetch this copies them to `target`, which is otherwise null.
Result<GitRefs> offer_refs(Store& store, const Tips& tips, const Repository* target);
// Completes a fetch of refs that were listed so.
Status copy_offered(Store& store, const Repository& target, const std::vector<GitRef>& refs);

// The refs among `tips` that have something which no ref of `host` reaches, and which did not come
// from the host. HEAD counts only while it is detached.
Result<std::vector<std::string>> refs_not_home(const Store& store, const Repository& host,
                                               const Tips& tips);

}  // namespace hermitfs::git
