// pymoe-download: the parts of upstream's `-hf` that pymoe/downloader.py uses. Each prints one JSON object.
//
//   choose TAG FILE         of the names on stdin, the shards and sidecars to load; either argument may be empty
//   fetch URL BLOB LOCK     downloads or resumes a file, with HF_TOKEN
//   link REPO BLOB ENTRY    enters a blob in a snapshot
#include <sys/prctl.h>

#include <csignal>
#include <filesystem>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

#include "common.h"
#include "download.h"
#include "hf-cache.h"
#include "json.h"
#include "log.h"

// Takes the place of llama-common's, so that upstream's rules choose from any listing, such as an older snapshot's.
// Upstream's own hides why a request failed, and moves refs/main away from the files that are here.
__attribute__((visibility("default"))) hf_cache::hf_files hf_cache::get_repo_files(const std::string&,
                                                                                   const std::string&) {
    hf_files files;
    for (hf_file file; std::getline(std::cin, file.path);) files.push_back(file);
    return files;
}

namespace {

common_json choose(const std::string& tag, const std::string& file) {
    common_params_model model;
    model.hf_repo = "-/-:" + tag;  // not a valid name, so neither the hub nor the cache is asked
    model.hf_file = file;
    common_download_opts options;
    options.download_mmproj = true;
    options.download_mtp = true;
    const common_download_hf_plan plan = common_download_get_hf_plan(model, options);
    if (!std::cin.eof()) throw std::runtime_error("llama-common was linked with -Bsymbolic: rebuild without it");

    common_json shards = common_json::array();
    for (const hf_cache::hf_file& shard : plan.model_files) shards.push_back(shard.path);
    return common_json::object({{"shards", shards}, {"projector", plan.mmproj.path}, {"mtp", plan.mtp.path}});
}

common_json fetch(const std::string& url, const std::string& blob, const std::string& lock) {
    common_download_opts options;
    options.bearer_token = common_get_env("HF_TOKEN");
    const int status = common_download_file_single(url, blob, options, /*skip_etag=*/true, lock);
    return common_json::object({{"status", status}});
}

common_json link_blob(const std::string& repo, const std::string& blob, const std::string& entry) {
    hf_cache::hf_file file;
    file.repo_id = repo;
    file.oid = std::filesystem::path(blob).filename().string();
    file.local_path = blob;
    file.final_path = entry;
    if (!std::filesystem::exists(hf_cache::finalize_file(file))) throw std::runtime_error("cannot write " + entry);
    return common_json::object();
}

common_json run(const std::vector<std::string>& words) {
    if (words.size() == 3 && words[0] == "choose") return choose(words[1], words[2]);
    if (words.size() == 4 && words[0] == "fetch") return fetch(words[1], words[2], words[3]);
    if (words.size() == 4 && words[0] == "link") return link_blob(words[1], words[2], words[3]);
    throw std::runtime_error("this program is internal: use pymoe pull");
}

}  // namespace

int main(int argc, char** argv) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);  // a killed pymoe leaves no download running
    common_log_set_verbosity_thold(LOG_LEVEL_ERROR);
    int status = 0;
    try {
        std::cout << run(std::vector<std::string>(argv + 1, argv + argc)).dump_safe() << '\n';
    } catch (const std::exception& error) {
        std::cout << common_json::object({{"error", error.what()}}).dump_safe() << '\n';
        status = 1;
    }
    common_log_flush(common_log_main());
    return status;
}
