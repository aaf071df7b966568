#include "engine/io/mirrors.h"

#include "engine/base/paths.h"
#include "engine/io/mirror_file.h"
#include "engine/io/reader.h"

namespace moe {
namespace {

// Empty if the mirror lacks this shard.
std::string find_copy(Environment& environment, const std::string& mirror, const Index& index, size_t shard,
                      const std::string& name) {
    if (environment.status(mirror).value_or(FileStatus()).folder) {
        for (const std::string& known : {name, index.shards[shard]->path()}) {
            const std::string plain = namesake_in(mirror, known), packed = plain + std::string(kMirrorEnding);
            if (environment.exists(packed)) return packed;
            if (environment.exists(plain)) return plain;
        }
        return "";
    }
    // A worker may have only some of the shards.
    std::string ending = format("-%05zu-of-%05zu.gguf", shard + 1, index.shards.size());
    const std::string own = name.substr(minus(name.size(), ending.size()));
    if (index.partial && own.find("-of-") == ending.find("-of-")) {
        ending = own;
    } else if (index.shards.size() == 1) {
        return mirror;
    }
    const std::string sibling = mirror.substr(0, minus(mirror.size(), ending.size())) + ending;
    return environment.exists(sibling) ? sibling : "";
}

// That two files were found equal, as they are now. Version 1.
class Certificate {
public:
    Certificate(Environment& environment, const File& shard, const File& copy, const std::string& part)
        : environment_(environment) {
        const std::string folder = environment.cache_folder();
        if (!folder.empty())
            path_ = folder + format("/mirrors/%016" PRIx64 ".txt",
                                    hash(shard.path() + '\n' + environment.absolute(copy.path()) + part));
        for (const File* file : {&shard, &copy})
            text_ += format("%" PRIu64 " %" PRIu64 " %" PRIu64 "\n", file->facts().inode, file->size(),
                            file->facts().modified_ns);
    }

    bool exists() const try {
        return environment_.exists(path_) &&
               read_bytes(environment_, environment_.open(path_), 0, text_.size()) == text_;
    } catch (const Error&) {
        return false;
    }

    void issue() const try {
        if (!path_.empty()) environment_.replace(path_, text_);
    } catch (const Error&) {  // the next start compares again
    }

private:
    Environment& environment_;
    std::string path_, text_ = "pymoe-compared 1\n";
};

bool same_file(const File& a, const File& b) {
    return a.facts().device == b.facts().device && a.facts().inode == b.facts().inode;
}

Copy open_copy(Environment& environment, const std::string& path, const Index& index, size_t shard) {
    const SharedFile file = environment.open(path);
    if (auto extents = read_mirror_header(environment, file, *index.shards[shard])) return {file, std::move(*extents)};
    if (file->size() != index.shards[shard]->size())
        throw Error(path + " has another size than the model: copy it again");
    return {file, expert_extents(index, int(shard), 1)};
}

void fill(Environment& environment, const Index& index, const std::vector<std::string>& names, bool paced,
          const Log& log, Mirror& mirror) {
    if (!environment.exists(mirror.name)) throw Error("there is no such file or folder");
    bool any = false, announced = false;
    for (size_t i = 0; i < index.shards.size(); ++i) {
        const SharedFile& shard = index.shards[i];
        const std::string path =
            find_copy(environment, mirror.name, index, i, i < names.size() ? names[i] : shard->path());
        const Copy& copy = mirror.copies.emplace_back(path.empty() ? Copy{} : open_copy(environment, path, index, i));
        if (copy.extents.empty()) continue;
        any = true;
        if (same_file(*shard, *copy.file)) {
            if (paced) continue;  // the pace makes it another drive
            throw Error("it is the model itself");
        }
        const Certificate certificate(environment, *shard, *copy.file, index.name_part());
        if (certificate.exists()) continue;
        if (!std::exchange(announced, true)) log("comparing the mirror " + mirror.name + " with the model, once");
        compare(environment, shard, copy, {});
        certificate.issue();
    }
    if (!any) throw Error("it holds no copy of this model: run pymoe mirror, or copy the model there");
}

}  // namespace

std::vector<Mirror> open_mirrors(Environment& environment, const Index& index, const std::vector<std::string>& names,
                                 const Settings& settings, const Log& log) {
    std::vector<Mirror> mirrors;
    for (size_t position = 0; position < settings.mirrors.size(); ++position) {
        Mirror mirror{settings.mirrors[position], {}, position};
        try {
            fill(environment, index, names, !settings.pace.empty(), log, mirror);
            mirrors.push_back(std::move(mirror));
        } catch (const Error& error) {
            log("dropping the mirror " + mirror.name + ": " + error.what());
        }
    }
    return mirrors;
}

}  // namespace moe
