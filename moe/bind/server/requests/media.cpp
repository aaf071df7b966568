#include "bind/server/requests/media.h"

#include "bind/server/request_hooks.h"
#include "bind/server/requests/attachments.h"

namespace moe {
namespace {

struct Medium {
    const char* name;
    bool readable;
};

std::optional<Medium> medium_of(const std::string& type, const server_chat_params& options) {
    if (type == "image_url") return Medium{"an image", options.allow_image};
    if (type == "input_audio") return Medium{"a recording", options.allow_audio};
    if (type == "input_video" || type == "video_url") return Medium{"a video", options.allow_video};
    return {};
}

// Upstream's converters pass only images on, so other media come from them as such.
Json under_its_own_type(const Json& part) {
    const std::string url = text(field(part, "image_url"), "url");
    for (const std::string kind : {"audio", "video"}) {
        if (string_starts_with(url, "data:" + kind + "/"))
            return {{"type", "input_" + kind}, {"input_" + kind, {{"url", url}}}};
    }
    return part;
}

bool decodes(mtmd_context* projector, const raw_buffer& file, const mtmd_helper_init_opt& options) try {
    process_mtmd_prompt(projector, get_media_marker(), {file}, options, true);
    return true;
} catch (const std::runtime_error&) {
    return false;
}

}  // namespace

void load_media(MediaLoader load, Json& content, const server_chat_params& options, MediaFiles& files) {
    for (Json& part : content) {
        if (!medium_of(text(part, "type"), options)) continue;
        Json parts = Json::array({under_its_own_type(part)});
        const Medium medium = *medium_of(text(parts[0], "type"), options);
        if (!medium.readable) {
            part = text_part(note_for(medium.name, "this model cannot take such input", part.dump_safe()));
            continue;
        }
        try {
            load(parts, options, files);
            part = parts[0];
        } catch (const std::exception& error) {
            part = text_part(note_for(medium.name, "it could not be loaded", part.dump_safe(), error.what()));
        }
    }
}

server_tokens tokenize_with_media(task_response_type api, mtmd_context* projector, const std::string& prompt,
                                  const std::vector<raw_buffer>& files, const mtmd_helper_init_opt& options,
                                  bool only_count) try {
    return process_mtmd_prompt(projector, prompt, files, options, only_count);
} catch (const std::runtime_error&) {
    const std::string marker = get_media_marker();
    const std::vector<std::string> texts = string_split(prompt, marker);
    if (api == TASK_RESPONSE_TYPE_OAI_ASR) throw;
    if (texts.size() != files.size() + 1)
        throw std::invalid_argument(string_format("the prompt has places for %zu media files, and the request has %zu",
                                                  texts.size() - 1, files.size()));
    std::string mended = texts[0];
    std::vector<raw_buffer> sound;
    for (size_t i = 0; i < files.size(); ++i) {
        const bool good = decodes(projector, files[i], options);
        if (good) sound.push_back(files[i]);
        mended +=
            good ? marker : note_for("a media file", "it could not be decoded", {files[i].begin(), files[i].end()});
        mended += texts[i + 1];
    }
    return process_mtmd_prompt(projector, mended, sound, options, only_count);
}

}  // namespace moe
