"""Falcon's specification, line by line in eager PyTorch, in any dtype. It shares no code with ropewalk."""

import math

import torch
from torch.nn import functional as F


def rms(x, eps=2**-23):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


def sq(x):
    return x.clamp(min=0) ** 2


class Plain:
    def __init__(self, config, weights, token_id, dtype=torch.float32):
        """`token_id` looks up a special token's string."""
        self.config, self.dtype = config, dtype
        self.w = {name: tensor.to(dtype) for name, tensor in weights.items()}
        self.id = lambda name: token_id(f"<|{name}|>")

    def prefill(self, pixels, text, before=()):
        """The hidden states of `before`, the image and `text`. It starts a new cache."""
        rows, cols = pixels.shape[0] // 16, pixels.shape[1] // 16
        markers = [self.id("image_cls"), *(self.id(f"image_reg_{n}") for n in (1, 2, 3, 4))]
        ids = torch.tensor([*before, *markers, *[self.id("image")] * (rows * cols), self.id("end_of_image"), *text])
        self.patches = patches = ids == self.id("image")
        still = patches | torch.isin(ids, torch.tensor([*markers[1:], self.id("end_of_image")]))
        space = torch.zeros(len(ids), 2, dtype=self.dtype)
        high, wide = math.sqrt(rows / cols), math.sqrt(cols / rows)
        space[patches] = torch.cartesian_prod(
            torch.linspace(-high, high, rows, dtype=self.dtype), torch.linspace(-wide, wide, cols, dtype=self.dtype)
        )
        x = self.w["tok_embeddings.weight"][ids]
        cut = pixels.to(self.dtype).view(rows, 16, cols, 16, 3).permute(0, 2, 1, 3, 4).reshape(-1, 768)
        x[patches] = cut @ self.w["img_projector.weight"].T
        span = patches | torch.isin(ids, torch.tensor(markers))
        mask = torch.ones(len(ids), len(ids), dtype=torch.bool).tril() | (span[:, None] & span)
        self.cache = [None] * self.config.n_layers
        return self.forward(x, (~still).cumsum(0) - 1, space, mask)

    def step(self, x):
        return self.forward(x[None], torch.tensor([self.time + 1]), torch.zeros(1, 2, dtype=self.dtype), None)[0]

    def forward(self, x, time, space, mask):
        config, w, self.time = self.config, self.w, int(time[-1])
        heads, kv_heads, d = config.n_heads, config.n_kv_heads, config.head_dim
        rates = config.rope_theta ** (-4 * torch.arange(d // 4, dtype=self.dtype) / d)
        spatial = torch.einsum("sa,mfa->msf", space, w["freqs_cis_golden"])
        angles = torch.cat([(time[:, None] * rates).expand(heads, -1, -1), spatial], 2)
        cos, sin = angles.cos(), angles.sin()

        def rotate(x):
            u, v = x[..., 0::2], x[..., 1::2]
            return torch.stack([u * cos - v * sin, u * sin + v * cos], -1).flatten(-2)

        for n in range(config.n_layers):
            qkv = (rms(x) @ w[f"layers.{n}.attention.wqkv.weight"].T).view(len(x), -1, d).transpose(0, 1)
            q, k, v = qkv.split([heads, kv_heads, kv_heads])
            k, v = (each.repeat_interleave(heads // kv_heads, 0) for each in (rms(k), v))
            q, k = rotate(rms(q)), rotate(k)
            if self.cache[n] is None:  # with room for every token, so that a step copies nothing
                self.cache[n] = (x.new_empty(2, heads, config.max_seq_len, d), 0)
            store, past = self.cache[n]
            length = past + len(x)
            store[0, :, past:length], store[1, :, past:length], self.cache[n] = k, v, (store, length)
            scores = q @ store[0, :, :length].mT / math.sqrt(d)
            if mask is not None:
                scores = scores.masked_fill(~mask, -math.inf)
            sinks = w[f"layers.{n}.attention.sinks"][:, None, None].expand(-1, len(x), 1)
            out = torch.cat([scores, sinks], 2).softmax(2)[..., :-1] @ store[1, :, :length]
            x = x + out.transpose(0, 1).flatten(1) @ w[f"layers.{n}.attention.wo.weight"].T
            z = rms(x) @ w[f"layers.{n}.feed_forward.w13.weight"].T
            x = x + (sq(z[:, 0::2]) * z[:, 1::2]) @ w[f"layers.{n}.feed_forward.w2.weight"].T
        return w["norm.weight"] * rms(x, config.norm_eps)

    def generate(self, h, limit, dedup=0.01):
        """Tokens, boxes and mask vectors, from the prompt's last hidden state. Centres come before sizes."""
        w, tokens, centres, sizes, vectors = self.w, [], [], [], []
        while True:
            tokens.append(token := int((w["output.weight"] @ h).argmax()))
            x = w["tok_embeddings.weight"][token]
            if token in (self.id("coord"), self.id("size")) and "coord_decoder.w1.weight" in w:
                head = "coord" if token == self.id("coord") else "size"
                logits = (w[f"{head}_decoder.w2.weight"] @ sq(w[f"{head}_decoder.w1.weight"] @ h)).view(2, -1)
                bins, ranked = logits.shape[1], logits.argsort(1, descending=True).T[:10].to(self.dtype)
                if head == "coord":
                    fresh = [c for c in ranked / bins if not any((c - old).abs().max() < dedup for old in centres)]
                    centres.append(value := fresh[0] if fresh else ranked[0] / bins)
                else:
                    sizes.append(value := 2 ** (math.log2(bins) * (ranked[0] / (bins - 1) - 1)))
                phi = 2 * math.pi * w[f"{head}_encoder.embed.weight"] @ value
                x = w[f"{head}_encoder.transform.weight"] @ torch.cat([phi.cos(), phi.sin()])
            elif token == self.id("seg") and "conv_segm.bias" in w:
                for j in range(self.config.num_segm_layers - 1):
                    h = sq(w[f"proj_segm.layers.{j}.weight"] @ h + w[f"proj_segm.layers.{j}.bias"])
                vectors.append(w["proj_segm.pixel_layer.weight"] @ h)
            if token in (self.id("end_of_text"), self.id("end_of_query")) or len(tokens) == limit:
                return tokens, [[*c.tolist(), *s.tolist()[::-1]] for c, s in zip(centres, sizes, strict=False)], vectors
            h = self.step(x)

    def features(self, hidden, pixels, hi, rho):
        """U, as `[channels, height, width]`, by dense attention over the whole canvas."""
        w = {name.removeprefix("itok_upsampler."): tensor for name, tensor in self.w.items()}
        g, rows, cols, side = hi // 16, pixels.shape[0] // 16, pixels.shape[1] // 16, rho * hi // 16
        grid = F.pad(hidden[self.patches].T.reshape(1, -1, rows, cols), (0, g - cols, 0, g - rows))
        low = F.conv2d(grid, w["conv_segm.weight"], w["conv_segm.bias"], padding=1)
        if rho == 1:
            return low[0, :, :rows, :cols]

        def encoder(name, x):
            if name != "key_features_encoder":
                x = F.conv2d(x, w[f"{name}.0.weight"])
            for block in (f"{name}.1.block", f"{name}.2.block"):
                y = x
                for norm, conv in ((0, 2), (3, 5)):
                    y = F.silu(F.group_norm(y, 8, w[f"{block}.{norm}.weight"], w[f"{block}.{norm}.bias"], 1e-5))
                    y = F.conv2d(y, w[f"{block}.{conv}.weight"])
                x = x + y
            return x

        image = F.pad(pixels.to(self.dtype).permute(2, 0, 1), (0, hi - 16 * cols, 0, hi - 16 * rows))
        mean, deviation = image.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
        a = encoder("image_encoder", ((image / 2 + 0.5 - mean) / deviation)[None])
        line, freqs = torch.arange(hi, dtype=self.dtype) / (hi - 1), w["rope.freqs"][..., None, None]
        alpha = line[:, None] * freqs[0] + line * freqs[1]
        a = a * alpha.cos() + torch.cat([-a[:, 64:], a[:, :64]], 1) * alpha.sin()
        q = F.conv2d(F.avg_pool2d(encoder("query_encoder", a), 16 // rho), w["cross_decode.conv2d.weight"], padding=1)
        maps = F.conv2d(F.normalize(low, dim=1).transpose(0, 1), w["key_features_encoder.0.basis"], padding=2)
        maps = maps / F.conv2d(low.new_ones(1, 1, g, g), low.new_ones(1, 1, 5, 5), padding=2)
        k2 = encoder("key_features_encoder", maps.reshape(1, 128, -1, g, g).softmax(1).mean(2))
        k = torch.cat([F.avg_pool2d(encoder("key_encoder", a), 16), k2], 1)
        k = encoder("aggregation", F.pad(k, (1, 1, 1, 1), mode="reflect"))

        name = "cross_decode.cross_attn"
        weight, bias = w[f"{name}.attention.in_proj_weight"], w[f"{name}.attention.in_proj_bias"]
        q = (w[f"{name}.norm_q.weight"] * rms(q[0].flatten(1).T)) @ weight[:128].T + bias[:128]
        k = (w[f"{name}.norm_k.weight"] * rms(k[0].flatten(1).T)) @ weight[128:256].T + bias[128:256]
        u, cells = (torch.arange(side, dtype=torch.float64)[:, None] + 0.5) / side, torch.arange(g)
        sees = (cells >= (g * (u - 0.1).clamp(min=0)).floor()) & (cells < (g * (u + 0.1).clamp(max=1)).ceil())
        window = (sees[:, None, :, None] & sees[None, :, None, :]).reshape(side * side, g * g)
        scores = torch.einsum("phc,nhc->hpn", q.view(-1, 4, 32), k.view(-1, 4, 32)) / math.sqrt(32)
        out = low.reshape(4, -1, g * g) @ scores.masked_fill(~window, -math.inf).softmax(2).mT
        return out.reshape(-1, side, side)[:, : rho * rows, : rho * cols]
