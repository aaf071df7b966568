#include "conversations/store/prompt_tree.h"

#include <algorithm>
#include <utility>

namespace moe {
namespace {

constexpr uint64_t kUsualHeaderBytes = 4 * KiB;

}  // namespace

void PromptTree::refresh(const std::vector<SharedPromptFile>& queued) {
    const std::vector<std::string> names = environment_.list(folder_);
    std::map<uint64_t, Entry> before = std::exchange(entries_, {});
    for (const std::string& name : names) {
        const auto file = PromptFile::named(folder_, name);
        if (!file || unusable_.count(file->id)) continue;
        const auto known = before.find(file->id);
        entries_.emplace(file->id, known == before.end() ? Entry{std::make_shared<PromptFile>(*file)} : known->second);
    }
    for (const SharedPromptFile& file : queued) {
        if (file->folder == folder_) entries_[file->id] = {file, true};
    }
    children_.clear();
    for (const auto& [id, entry] : entries_) children_.emplace(entry.file->parent, id);
}

// Null if it cannot be read now.
SharedPromptFile PromptTree::header_of(uint64_t id, Survey& survey) {
    Entry& entry = entries_.at(id);
    if (entry.read) return entry.file;
    try {
        PromptFile file = *entry.file;
        const SharedFile opened = environment_.open_sealed(file.path());
        std::string start;
        file.read_header(opened->size(), [&](uint64_t bytes) -> std::string_view {
            return start.size() < bytes ? start = opened->read(0, std::max(bytes, kUsualHeaderBytes)) : start;
        });
        entry = {std::make_shared<PromptFile>(std::move(file)), true};
    } catch (const Error& error) {
        const std::string trouble = reject(*entry.file, error);
        if (survey.trouble.empty()) survey.trouble = trouble;
    }
    work_.note();
    return entry.read ? entry.file : nullptr;
}

Survey PromptTree::search(const Marks& prompt, int reach, const std::vector<SharedPromptFile>& queued) {
    refresh(queued);
    Survey survey;
    for (std::vector<Branch> branches{{nullptr, nullptr, 0}}; !branches.empty();) {
        const auto [parent, cells, shared] = std::move(branches.back());
        branches.pop_back();
        const auto [begin, end] = children_.equal_range(parent ? parent->id : 0);
        for (auto child = begin; child != end; ++child) {
            const SharedPromptFile file = header_of(child->second, survey);
            if (!file || file->first > shared + reach) continue;
            if (parent ? file->first <= parent->first || file->first > parent->end() : file->first != 0) continue;
            const bool on_path = file->first <= shared && parent == cells;
            const int before = std::min(shared, file->first);
            if (file->kind != PromptFile::Kind::Cells) {
                if (cells && (on_path || file->kind == PromptFile::Kind::Head))
                    survey.ways.push_back({cells, before, file});
                continue;
            }
            const auto rest = prompt.begin() + before;
            const int more =
                on_path ? std::mismatch(file->marks.begin(), file->marks.end(), rest, prompt.end()).second - rest : 0;
            if (more) survey.ways.push_back({survey.cells[file->id] = file, before + more, nullptr});
            if (more || (cells && reach)) branches.push_back({file, more ? file : cells, before + more});
        }
    }
    return survey;
}

std::string PromptTree::reject(const PromptFile& file, const std::exception& error) {
    if (dynamic_cast<const Missing*>(&error)) return "";
    const bool damaged = dynamic_cast<const Damaged*>(&error);
    if (damaged) environment_.remove(file.path());
    if (!damaged && !dynamic_cast<const NewerFormat*>(&error))
        return "doing without " + file.path() + " for one request: " + error.what();
    unusable_.insert(file.id);
    return "ignoring " + file.path() + ": " + error.what();
}

}  // namespace moe
