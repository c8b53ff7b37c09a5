"""A ViT as ONNX operators, built directly from its tensors."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tokencut_rt.models.backbones import Architecture, remove_key_bias
from tokencut_rt.models.detector import NORM_EPSILON
from tokencut_rt.models.onnx.graph_builder import GraphBuilder
from tokencut_rt.models.quantisation.static_int8 import compute_query_key_scales, quantise_linear

# Besides the embedding and the key projection, these layers lose the most accuracy in int8.
_UNQUANTISED_LAYERS = ("blocks.0.mlp.fc1", "blocks.0.mlp.fc2")


@dataclass(frozen=True)
class GraphOptions:
    """The precision of the graph, and its optional outputs.

    Attributes:
        float16: Run the unquantised layers in float16.
        onnxruntime_attention: Use the `MultiHeadAttention` operator. ONNX Runtime does not fuse
            standard attention, and would allocate patches^2 floats per head.
        class_attention: Append to each key the class token's attention to that patch, per head.
        ranges: The ranges of the input channels of each layer to run in int8, by layer name.
        measure_ranges: Output those ranges for every quantisable layer, under the layer's name.
    """

    float16: bool = False
    onnxruntime_attention: bool = False
    class_attention: bool = False
    ranges: Mapping[str, np.ndarray] | None = None
    measure_ranges: bool = False

    @property
    def dtype(self) -> type:
        return np.float16 if self.float16 else np.float32


class VitBuilder:
    """Adds one ViT to `graph`. `prefix` precedes the names of its layers in a calibration."""

    def __init__(
        self,
        graph: GraphBuilder,
        options: GraphOptions,
        architecture: Architecture,
        tensors: dict[str, np.ndarray],
        prefix: str = "",
    ) -> None:
        self.graph, self.op, self.options = graph, graph.add_op, options
        self.architecture, self.tensors, self.prefix = architecture, tensors, prefix
        # `add_keys` sets these to the tokens after each block, and the grid's (rows, columns).
        self.block_outputs: list[str] = []
        self.grid_hw = ""

    def add_keys(self, pixels: str, position: str) -> str:
        """Map (batch, H, W, 3) `pixels` from 0 to 255 to float32 keys, (batch, patches, channels)."""
        graph, op, tokens = self.graph, self.op, self._embed_patches(pixels, position)
        for block in (f"blocks.{index}" for index in range(self.architecture.depth - 1)):
            qkv = self._add_linear(tokens, f"{block}.attn.qkv", f"{block}.norm1", split_count=3)
            attended = self._add_attention(block, *qkv)
            tokens = op("Add", tokens, *self._add_linear(attended, f"{block}.attn.proj"))
            hidden = op("Gelu", *self._add_linear(tokens, f"{block}.mlp.fc1", f"{block}.norm2"))
            tokens = op("Add", tokens, *self._add_linear(hidden, f"{block}.mlp.fc2"))
            self.block_outputs.append(tokens)

        tokens = self._add_norm(tokens, "key_norm")
        (keys,) = self._add_linear(tokens, "key")
        if self.options.class_attention:
            (query,) = self._add_linear(graph.add_slice(tokens, 1, 0, 1), "query")
            weights = op("Squeeze", self._add_attention_weights(query, keys), graph.add_ints(2))
            keys = op("Concat", keys, graph.add_transpose(weights), axis=2)
        patch_keys = graph.add_slice(keys, 1, len(self.tensors["prefix"]))
        return graph.with_dtype(np.float32).add_cast(patch_keys)

    def add_features(self, taps: tuple[int, ...]) -> str:
        """Concatenate the normalised patch tokens after the blocks in `taps`, counted from 1."""
        graph, op, width = self.graph, self.op, self.architecture.width
        # TensorRT requires a bias of the scale's shape, although ONNX makes it optional.
        parameters = graph.add_floats(np.ones(width)), graph.add_floats(np.zeros(width))
        tapped = [self.block_outputs[tap - 1] for tap in taps]
        features = [
            op("LayerNormalization", tokens, *parameters, epsilon=NORM_EPSILON) for tokens in tapped
        ]
        return graph.add_slice(op("Concat", *features, axis=2), 1, len(self.tensors["prefix"]))

    def _embed_patches(self, pixels: str, position: str) -> str:
        """Normalise `pixels`, pad them to a multiple of the patch size, and return the tokens."""
        patch, graph, op, ints = self.architecture.patch, self.graph, self.op, self.graph.add_ints
        mean, std = np.array(self.architecture.mean), np.array(self.architecture.std)
        shape = op("Shape", pixels)
        batch, size_hw = op("Gather", shape, ints(0)), op("Gather", shape, ints(1, 2))
        self.grid_hw = op("Div", op("Add", size_hw, ints(patch - 1)), ints(patch))
        padding_hw = op("Sub", op("Mul", self.grid_hw, ints(patch)), size_hw)

        offsets, scales = graph.add_floats(255 * mean), graph.add_floats(1 / (255 * std))
        if self.options.float16:
            pads = op("Concat", ints(0, 0, 0, 0, 0), padding_hw, ints(0), axis=0)
        else:
            # Flatten each row, because CPU engines are slow on an innermost axis of length 3.
            # The float16 graph does not, because it makes TensorRT's engine larger.
            pixels, width = op("Reshape", pixels, ints(0, 0, -1)), op("Gather", shape, ints(2))
            offsets, scales = op("Tile", offsets, width), op("Tile", scales, width)
            pads = op("Concat", ints(0, 0, 0, 0), op("Mul", padding_hw, ints(1, 3)), axis=0)
        pixels = op("Pad", op("Mul", op("Sub", pixels, offsets), scales), pads)

        # A strided convolution is equivalent, but is recompiled for every frame size.
        axes = ints(-1, patch), op("Gather", self.grid_hw, ints(1)), ints(patch * 3)
        patch_rows = op("Reshape", pixels, op("Concat", *axes, axis=0))
        patches = op("Transpose", patch_rows, perm=[0, 2, 1, 3])
        patches = op("Reshape", patches, op("Concat", batch, ints(-1, patch * patch * 3), axis=0))
        tokens = op("Add", *self._add_linear(patches, "embed"), graph.add_cast(position))
        prefix = graph.add_floats(self.tensors["prefix"][None])
        prefix = op("Expand", prefix, op("Concat", batch, ints(1, 1), axis=0))
        return op("Concat", prefix, tokens, axis=1)

    def _add_attention(self, block: str, query: str, key: str, value: str) -> str:
        graph, op, width, heads = (
            self.graph,
            self.op,
            self.architecture.width,
            self.architecture.heads,
        )
        if self.options.onnxruntime_attention:
            qkv = query, key, value
            return op("MultiHeadAttention", *qkv, domain="com.microsoft", num_heads=heads)
        names = [f"{self.prefix}{block}.attn.{name}" for name in ("query", "key")]
        for name, values in zip(names, (query, key), strict=True):
            self._add_range_output(values, name, width)
        # TensorRT fuses attention in float16, which gains more than an int8 product does.
        ranges = None if self.options.float16 else self.options.ranges
        if ranges:
            smoothing, scale = compute_query_key_scales(*(ranges[name] for name in names))
            query, key = (
                graph.add_quantise_dequantise(op("Mul", values, graph.add_floats(factors)), scale)
                for values, factors in ((query, smoothing), (key, 1 / smoothing))
            )
        weights = self._add_attention_weights(query, key, scale_logits=bool(ranges))
        attended = op("MatMul", weights, self._split_heads(value, 2, 1, 3))
        attended = op("Transpose", attended, perm=[0, 2, 1, 3])
        return op("Reshape", attended, graph.add_ints(0, 0, width))

    def _add_attention_weights(self, query: str, key: str, scale_logits: bool = False) -> str:
        """Return the softmax weights. `scale_logits` scales after the product, not the query."""
        op, query, key = self.op, self._split_heads(query, 2, 1, 3), self._split_heads(key, 2, 3, 1)
        scale = self.graph.add_floats((self.architecture.width // self.architecture.heads) ** -0.5)
        if scale_logits:
            return op("Softmax", op("Mul", op("MatMul", query, key), scale), axis=-1)
        return op("Softmax", op("MatMul", op("Mul", query, scale), key), axis=-1)

    def _split_heads(self, tokens: str, *axes: int) -> str:
        """Reshape to (batch, tokens, heads, head_dim), and permute the last three to `axes`."""
        heads = self.architecture.heads
        shape = self.graph.add_ints(0, 0, heads, self.architecture.width // heads)
        return self.op("Transpose", self.op("Reshape", tokens, shape), perm=[0, *axes])

    def _add_linear(
        self, tokens: str, layer: str, norm: str = "", split_count: int = 1
    ) -> list[str]:
        """Apply the layer `norm`, if any, then `layer` as `split_count` products of equal width."""
        graph, op, floats = self.graph, self.op, self.graph.add_floats
        weight, bias = self.tensors[f"{layer}.weight"], self.tensors[f"{layer}.bias"]
        if self.options.float16 and not self.options.ranges and layer.endswith("attn.qkv"):
            bias = remove_key_bias(bias)
        if (ranges := (self.options.ranges or {}).get(self.prefix + layer)) is None:
            tokens = self._add_norm(tokens, norm) if norm else tokens
            matrices = [floats(chunk.T) for chunk in np.split(weight, split_count)]
        else:
            int8 = quantise_linear(weight, bias, ranges, after_gelu=layer.endswith("fc2"))
            if norm:
                tokens = self._add_norm(tokens, norm, int8.smoothing_scale)
            else:
                tokens = op("Mul", tokens, floats(int8.smoothing_scale))
            if int8.shift:
                tokens = op("Add", tokens, floats(int8.shift))
            tokens, bias = graph.add_quantise_dequantise(tokens, int8.input_scale), int8.bias
            chunks = np.hsplit(int8.weight, split_count), np.split(int8.weight_scales, split_count)
            matrices = list(map(graph.add_int8_matrix, *chunks))
        if layer.startswith("blocks.") and layer not in _UNQUANTISED_LAYERS:
            self._add_range_output(tokens, self.prefix + layer, weight.shape[1])
        pairs = zip(matrices, np.split(bias, split_count), strict=True)
        return [op("Add", op("MatMul", tokens, matrix), floats(chunk)) for matrix, chunk in pairs]

    def _add_range_output(self, values: str, name: str, channel_count: int) -> None:
        if self.options.measure_ranges:
            magnitudes = self.op("Abs", values)
            ranges = self.op("ReduceMax", magnitudes, self.graph.add_ints(0, 1), keepdims=0)
            self.graph.add_output(ranges, name, [channel_count])

    def _add_norm(self, tokens: str, layer: str, output_scale: np.ndarray | float = 1.0) -> str:
        gain = self.graph.add_floats(self.tensors[f"{layer}.weight"] * output_scale)
        bias = self.graph.add_floats(self.tensors[f"{layer}.bias"] * output_scale)
        epsilon = self.architecture.epsilon
        return self.op("LayerNormalization", tokens, gain, bias, axis=-1, epsilon=epsilon)
