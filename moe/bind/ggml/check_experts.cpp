#include "bind/ggml/check_experts.h"

#include "engine/io/piece_reader.h"
#include "ggml.h"

namespace moe {

void check_experts(Environment& environment, const Index& index) {
    for (const Layer& layer : index.layers) {
        for (const Part& part : layer.parts) {
            const TensorEntry& tensor = part.tensor;
            const uint64_t piece = std::max(part.bytes, round_down(PieceReader::kPieceBytes, part.bytes));
            PieceReader reader(environment, index.shards[tensor.shard], piece);
            for (uint64_t at = 0; at < tensor.bytes; at += piece) {
                reader.start(tensor.offset + at, std::min(piece, tensor.bytes - at));
                const std::string_view bytes = reader.finish();
                if (!ggml_validate_row_data(ggml_type(tensor.type), bytes.data(), bytes.size()))
                    throw Error("tensor '" + tensor.name + "' has invalid data");
            }
        }
    }
}

}  // namespace moe
