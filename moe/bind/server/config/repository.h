// The files that `-hf` takes of a repository, by upstream's own rules, for a listing that Python has made.
#pragma once

#include <string>
#include <vector>

namespace moe {

// Places in the listing. Without a model there are no shards, and -1 is no file.
struct RepositoryChoice {
    std::vector<int> shards = {};
    int projector = -1, mtp = -1;
};

// For `-hf REPOSITORY:tag -hff file`. Either may be empty.
RepositoryChoice choose_files(const std::vector<std::string>& names, const std::string& tag, const std::string& file);
// Whether it is a model's GGUF, and no projector, draft head or importance matrix.
bool is_model_file(const std::string& name);

}  // namespace moe
