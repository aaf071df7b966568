#include "server/prompt_tree.h"

#include <utility>

#include <algorithm>
#include <filesystem>

namespace moe {

void PromptTree::refresh(const std::vector<PromptFile>& queued) {
    std::map<uint64_t, Entry> before = std::exchange(entries_, {});
    std::error_code ignored;
    for (std::filesystem::directory_iterator name(folder_, ignored), end; name != end; name.increment(ignored)) {
        const auto file = PromptFile::named(folder_, name->path().filename());
        if (!file) continue;
        const auto known = before.find(file->id);
        entries_[file->id] = known == before.end() ? Entry{*file} : std::move(known->second);
    }
    for (const PromptFile& file : queued) {
        if (file.folder == folder_) entries_[file.id] = {file, true};
    }
    children_.clear();
    for (const auto& [id, entry] : entries_) children_.emplace(entry.file.parent, id);
    complained_ = false;
}

void PromptTree::search(const Marks& prompt, int reach, const Visit& visit) {
    descend({prompt, reach, visit}, 0, nullptr, 0);
}

void PromptTree::descend(const Search& search, uint64_t parent, const PromptFile* cells, int shared) {
    const auto [begin, end] = children_.equal_range(parent);
    for (auto child = begin; child != end; ++child) {
        if (rejected_.count(child->second)) continue;
        auto& [file, read] = entries_.at(child->second);
        try {
            if (!std::exchange(read, true)) file.read_header();
        } catch (const Error& error) {
            reject(file, error, !dynamic_cast<const NewerFormat*>(&error));
            continue;
        }
        const bool on_path = file.first <= shared && parent == (cells ? cells->id : 0);
        const int before = std::min(shared, file.first);
        if (file.first > shared + search.reach) continue;
        if (file.kind != PromptFile::Kind::Cells) {
            if (cells && (on_path || file.kind == PromptFile::Kind::Head)) search.visit(*cells, before, &file);
            continue;
        }
        const auto rest = search.prompt.begin() + before;
        const int more =
            on_path ? std::mismatch(file.marks.begin(), file.marks.end(), rest, search.prompt.end()).second - rest : 0;
        if (more) search.visit(file, before + more, nullptr);
        if (more || (cells && search.reach)) descend(search, file.id, more ? &file : cells, before + more);
    }
}

std::vector<PromptFile> PromptTree::path_to(const PromptFile& file) const {
    std::vector<PromptFile> path{file};
    while (path.back().parent) path.push_back(entries_.at(path.back().parent).file);
    std::reverse(path.begin(), path.end());
    return path;
}

void PromptTree::reject(const PromptFile& file, const std::exception& cause, bool remove) {
    rejected_.insert(file.id);
    if (!std::exchange(complained_, true)) log_("ignoring " + file.path() + ": " + cause.what());
    std::error_code ignored;
    if (remove) std::filesystem::remove(file.path(), ignored);
}

}  // namespace moe
