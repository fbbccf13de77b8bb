#include "policy/git_keys.h"

#include <algorithm>
#include <ranges>

#include "base/text.h"

namespace hermitfs {
namespace {

struct HarmlessKeys {
  std::string_view section;  // with ".*" for any subsection
  std::string_view names;    // with spaces between; "*" for all
};

// Harmless whatever their values. Left out on purpose, though they name no program: what names a
// file (core.excludesFile, commit.template), a merge strategy (pull.twohead, branch.*.mergeOptions)
// or a partial clone's source (remote.*.promisor), from which even `git status` may fetch.
constexpr HarmlessKeys kHarmlessKeys[] = {
    {"advice", "*"},
    {"am", "keepcr threeway"},
    {"apply", "ignorewhitespace whitespace"},
    {"author", "email name"},
    {"blame", "blankboundary coloring date showemail showroot"},
    {"branch", "autosetupmerge autosetuprebase"},
    {"branch.*",
     "description gh-merge-base github-pr-base-branch github-pr-owner-number gk-last-accessed "
     "gk-last-modified gk-merge-base merge rebase vscode-merge-base"},
    {"checkout", "defaultremote guess thresholdforparallelism"},
    {"clean", "requireforce"},
    {"color", "*"},
    {"color.*", "*"},
    {"column", "*"},
    {"commit", "cleanup gpgsign status verbose"},
    {"committer", "email name"},
    {"core",
     "abbrev autocrlf bare bigfilethreshold checkstat commentchar commitgraph compression "
     "deltabasecachelimit eol filemode fscache fsync fsyncmethod fsyncobjectfiles hidedotfiles "
     "ignorecase ignorestat logallrefupdates longpaths loosecompression multipackindex "
     "packedgitlimit packedgitwindowsize precomposeunicode preloadindex quotepath "
     "repositoryformatversion safecrlf sharedrepository sparsecheckout sparsecheckoutcone "
     "splitindex symlinks trustctime untrackedcache warnambiguousrefs whitespace"},
    {"diff",
     "algorithm colormoved colormovedws context ignoresubmodules indentheuristic interhunkcontext "
     "mnemonicprefix noprefix relative renamelimit renames submodule wserrorhighlight"},
    {"extensions",
     "compatobjectformat noop objectformat preciousobjects relativeworktrees "
     "worktreeconfig"},
    {"feature", "experimental manyfiles"},
    {"fetch", "fsckobjects prune prunetags recursesubmodules unpacklimit writecommitgraph"},
    {"format", "signoff subjectprefix"},
    {"gc",
     "aggressivedepth aggressivewindow auto autodetach autopacklimit cruftpacks packrefs "
     "pruneexpire reflogexpire reflogexpireunreachable worktreepruneexpire writecommitgraph"},
    {"gitflow.branch", "develop master"},
    {"gitflow.prefix", "bugfix feature hotfix release support versiontag"},
    {"github", "user"},
    {"gpg", "format"},
    {"grep", "extendedregexp linenumber patterntype"},
    {"gui", "encoding geometry wmstate"},
    {"http", "lowspeedlimit lowspeedtime postbuffer version"},
    {"i18n", "commitencoding logoutputencoding"},
    {"index", "skiphash sparse threads version"},
    {"init", "defaultbranch"},
    {"lfs", "fetchexclude fetchinclude locksverify repositoryformatversion"},
    {"lfs.*", "access locksverify"},
    {"log", "abbrevcommit date decorate excludedecoration follow mailmap showroot"},
    {"maintenance", "auto strategy"},
    {"merge", "autostash conflictstyle ff log renamelimit renames renormalize stat"},
    {"pack", "compression deltacachesize depth packsizelimit threads window windowmemory"},
    {"protocol", "version"},
    {"pull", "ff rebase"},
    {"push", "autosetupremote default followtags recursesubmodules"},
    {"rebase", "abbreviatecommands autosquash autostash stat updaterefs"},
    {"receive", "denycurrentbranch denydeletes denynonfastforwards fsckobjects"},
    {"remote.*",
     "fetch followremotehead gh-resolved glab-resolved mirror prune prunetags push "
     "skipdefaultupdate skipfetchall tagopt"},
    {"repack", "usedeltabaseoffset writebitmaps"},
    {"rerere", "autoupdate enabled"},
    {"safe", "directory"},  // git ignores it in a repository's own config
    {"status",
     "aheadbehind branch relativepaths renames short showstash showuntrackedfiles "
     "submodulesummary"},
    {"submodule", "active fetchjobs recurse"},
    {"submodule.*", "active branch fetchrecursesubmodules ignore shallow"},
    {"tag", "gpgsign"},
    {"transfer", "fsckobjects unpacklimit"},
    {"uploadpack", "allowanysha1inwant allowfilter allowreachablesha1inwant allowtipsha1inwant"},
    {"user", "email name signingkey useconfigonly"},
    {"worktree", "guessremote userelativepaths"},
};

bool among_words(std::string_view word, std::string_view words) {
  return std::ranges::any_of(std::views::split(words, ' '),
                             [&](const auto each) { return std::ranges::equal(each, word); });
}

bool is_among(const GitSetting& setting, const HarmlessKeys& keys) {
  const size_t dot = keys.section.find('.');
  if (setting.section != keys.section.substr(0, dot)) return false;
  if (setting.subsection.has_value() != (dot != std::string_view::npos)) return false;
  if (setting.subsection && !keys.section.ends_with('*') &&
      setting.subsection != keys.section.substr(dot + 1))
    return false;
  return keys.names == "*" || among_words(setting.name, keys.names);
}

// For NAME::ADDRESS, and for a scheme that it does not know, git runs git-remote-NAME.
bool is_plain_git_url(std::string_view url) {
  if (url.starts_with('-')) return false;
  const size_t colon = url.find_first_of(":/[");
  if (colon == std::string_view::npos) return true;
  if (url.substr(colon).starts_with("::")) return false;
  return !url.substr(colon).starts_with("://") ||
         among_words(url.substr(0, colon), "file git git+ssh http https ssh ssh+git");
}

bool has_harmless_value(const GitSetting& setting, std::string_view value) {
  const auto is = [&](std::string_view section, std::string_view names) {
    return is_among(setting, {section, names});
  };
  if (is("remote.*", "url pushurl") || is("submodule.*", "url") || is("remote", "pushdefault") ||
      is("branch.*", "remote pushremote"))
    return is_plain_git_url(value);
  if (is("submodule.*", "update")) return among_words(value, "checkout merge none rebase");
  if (is("extensions", "refstorage")) return among_words(value, "files reftable");
  if (is("core", "fsmonitor") || is("log", "showsignature"))
    return value.empty() || among_words(to_lower(value), "0 false no off");
  // Like log.showSignature, these can have git run gpg on what the sandbox wrote.
  if (is("format", "pretty")) return value.find('G') == value.npos;
  if (is("branch", "sort") || is("tag", "sort")) return value.find("signature") == value.npos;
  if (is("core", "hookspath")) return value == "/dev/null";
  return false;
}

}  // namespace

bool changes_meaning(const GitSetting& setting) {
  if (setting.section == "core")
    return !among_words(
        setting.name,
        "alternaterefscommand askpass editor fsmonitor fsmonitorhookversion gitproxy "
        "hookspath pager sshcommand");
  // Without partialClone, git fails at an object that is missing instead of fetching it.
  if (setting.section == "extensions") return setting.name != "partialclone";
  if (setting.section == "merge") return among_words(setting.name, "default driver recursive");
  if (among_words(setting.section, "branch remote submodule"))
    return among_words(setting.name,
                       "mergeoptions partialclonefilter promisor pushdefault pushremote pushurl "
                       "remote url vcs");
  return among_words(setting.section, "attr filter include includeif lfs url");
}

bool is_harmless(const GitSetting& setting) {
  if (setting.section.empty() && !setting.subsection) return true;  // git has no such key
  return std::ranges::any_of(kHarmlessKeys,
                             [&](const HarmlessKeys& keys) { return is_among(setting, keys); }) ||
         (setting.value && has_harmless_value(setting, *setting.value));
}

}  // namespace hermitfs
