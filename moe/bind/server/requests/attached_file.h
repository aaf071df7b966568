// A file that came inside a request.
#pragma once

#include <optional>
#include <string>

namespace moe {

class AttachedFile {
public:
    // `data` is a data URL, base64 or, as some clients send it, the text itself. A URL's own type comes first.
    AttachedFile(const std::string& data, std::string type);

    const std::string& type() const { return type_; }
    const std::string& bytes() const { return bytes_; }
    // A data URL, if it is an image, a recording or a video.
    std::optional<std::string> media_url() const;
    // In UTF-8 with plain newlines, if it is text.
    std::optional<std::string> words() const;

private:
    std::string type_, bytes_;
};

}  // namespace moe
