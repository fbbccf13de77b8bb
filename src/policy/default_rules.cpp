#include "policy/default_rules.h"

#include <algorithm>
#include <initializer_list>

namespace hermitfs {
namespace {

using NameList = std::initializer_list<std::string_view>;

bool is_one_of(std::string_view name, NameList names) {
  return std::ranges::find(names, name) != names.end();
}

bool starts_with_any(std::string_view name, NameList starts) {
  return std::ranges::any_of(starts, [&](auto start) { return name.starts_with(start); });
}

bool ends_with_any(std::string_view name, NameList ends) {
  return std::ranges::any_of(ends, [&](auto end) { return name.ends_with(end); });
}

std::string_view folder_name_of(FoldedNames path) {
  return path.size() > 1 ? path[path.size() - 2] : "";
}

bool is_example_name(std::string_view name) {
  return ends_with_any(name, {".example", ".sample", ".template"});
}

bool is_hidden_credential(std::string_view name) {
  return name.starts_with(".dev.vars") ||
         is_one_of(name, {".azure",       ".boto",           ".credentials.json",
                          ".dockercfg",   ".databrickscfg",  ".envrc",
                          ".gnupg",       ".htpasswd",       ".kaggle",
                          ".kube",        ".my.cnf",         ".npmrc",
                          ".oci",         ".password-store", ".pgpass",
                          ".pypirc",      ".s3cfg",          ".secret",
                          ".secrets",     ".sentryclirc",    ".terraform.d",
                          ".terraformrc", ".vault-token",    ".vault_pass"});
}

bool is_credential_in_folder(std::string_view folder, std::string_view name) {
  if (folder == ".config") return is_one_of(name, {"doctl", "gcloud", "gh", "hub", "op", "sops"});
  if (folder == ".docker") return name == "config.json";
  if (folder == ".m2") return is_one_of(name, {"settings.xml", "settings-security.xml"});
  if (folder == ".gradle") return name == "gradle.properties";
  // Deeper in a project, files of these names are mostly translations or schemas.
  return (folder.empty() || folder.starts_with('.')) &&
         is_one_of(name, {"auth.json", "oauth_creds.json", "token", "token.json"});
}

bool is_credential_file(std::string_view name) {
  if (name.ends_with(".env"))
    return !is_one_of(name, {"example.env", "sample.env", "template.env"});
  if (name.ends_with(".pem"))
    return name != "cacert.pem";  // the public roots that libraries bundle
  if (starts_with_any(name, {"id_dsa", "id_ecdsa", "id_ed25519", "id_rsa"}))
    return !name.ends_with(".pub");
  if (name.ends_with(".json") && starts_with_any(name, {"client_secret", "service-account",
                                                        "service_account", "serviceaccount"}))
    return true;
  return ends_with_any(name, {".jks", ".kdbx", ".key", ".keystore", ".keytab", ".kubeconfig",
                              ".ovpn", ".p12", ".p8", ".pfx", ".ppk", ".tfstate", ".tfstate.backup",
                              ".tfvars", ".tfvars.json"}) ||
         is_one_of(name, {"_netrc", "application_default_credentials.json", "credentials",
                          "credentials.json", "credentials.toml", "credentials.yaml",
                          "credentials.yml", "kubeconfig", "local.settings.json", "rclone.conf",
                          "secrets.json", "secrets.toml", "secrets.yaml", "secrets.yml"});
}

}  // namespace

bool is_secret_name(std::string_view name) {
  if (!name.starts_with('.')) return false;
  if (name.starts_with(".env.")) return !is_example_name(name);
  return is_one_of(name, {".env", ".ssh", ".aws", ".netrc", ".git-credentials"});
}

bool is_home_cache(FoldedNames path) {
  const std::string_view name = path.back();
  if (path.size() == 1)
    return (name.starts_with('.') && name.ends_with("history")) ||
           is_one_of(name, {".cache", ".npm", ".pnpm-store", ".lesshst", ".viminfo", ".wget-hsts",
                            ".zcompdump", ".sudo_as_admin_successful"});
  return path.size() == 2 && ((path[0] == ".local" && is_one_of(name, {"share", "state"})) ||
                              (path[0] == ".cargo" && is_one_of(name, {"registry", "git"})));
}

bool is_credential(FoldedNames path, bool is_folder) {
  const std::string_view name = path.back();
  const bool found = (name.starts_with('.') && is_hidden_credential(name)) ||
                     ((!is_folder || folder_name_of(path) == ".config") &&
                      is_credential_in_folder(folder_name_of(path), name)) ||
                     (!is_folder && is_credential_file(name));
  return found && !is_example_name(name);
}

bool is_tool_file(FoldedNames path) {
  const std::string_view name = path.back();
  const std::string_view folder = folder_name_of(path);
  // These stay held inside a folder that .hermitignore allows.
  if (is_one_of(name, {".envrc", ".mcp.json", ".openclaw"}) ||
      (folder == ".vscode" && name == "tasks.json") ||
      (folder == ".claude" && name.starts_with("settings") && name.ends_with(".json")))
    return true;
  if (path.size() == 1 && is_one_of(name, {"hooks", "git-hooks", "githooks"})) return true;
  if (folder == "mise") return name == "conf.d" || name.ends_with(".toml");
  if (starts_with_any(name, {"lefthook.", "lefthook-local.", "mise."}))
    return ends_with_any(name, {".json", ".jsonc", ".toml", ".yaml", ".yml"});
  return ends_with_any(name, {".code-workspace", ".sublime-project", ".sublime-workspace"}) ||
         is_one_of(name, {"bunfig.toml", "crush.json", "devbox.json", "opencode.json",
                          "opencode.jsonc", "pnpmfile.cjs", "pnpmfile.js", "prek.toml",
                          "rust-toolchain", "rust-toolchain.toml"});
}

bool is_unknown_dot_name(std::string_view name, bool is_file) {
  if (!name.starts_with('.')) return false;
  if (!is_file) return true;
  name = name.substr(0, name.find(".conflict-", 1));
  // The files that editors and atomic saves make for a moment.
  if (name.find('.', 1) != name.npos && ends_with_any(name, {".tmp", ".swp", ".swo", ".swx"}))
    return false;
  if (name.starts_with(".env.") && is_example_name(name)) return false;
  return !is_one_of(name, {".clang-format", ".dockerignore", ".editorconfig", ".eslintignore",
                           ".git-blame-ignore-revs", ".gitignore", ".gitkeep", ".keep", ".mailmap",
                           ".nojekyll", ".npmignore", ".prettierignore"});
}

bool is_version_control_name(std::string_view name) { return is_one_of(name, {".jj", ".hg"}); }

bool is_host_settings_name(std::string_view name) {
  return is_one_of(name, {".hermitignore", "crabbox.yaml", ".crabbox.yaml"});
}

}  // namespace hermitfs
