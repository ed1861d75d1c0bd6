"""The baselines: each model in plain PyTorch, as fast as that allows, with no use of the engine."""

import torch
import torch.nn.functional as F


class PlainDT:
    """Like the fused paths, it computes the input's share of the recall convolution only once."""

    def __init__(self, model, dtype, *, channels_last=False, compiled=False):
        self.model, self.dtype = model, dtype
        self.layout = torch.channels_last if channels_last else torch.contiguous_format
        if compiled:
            self.update = torch.compile(self.update, dynamic=False)

    @staticmethod
    def update(state, total, recall, weights):
        def conv(h, index):
            return F.conv2d(h, weights[index], padding=1)

        h = conv(state, 0) + recall
        h = (conv(conv(h, 1).relu_(), 2).add_(h)).relu_()
        h = (conv(conv(h, 3).relu_(), 4).add_(h)).relu_()
        return h, total + conv(conv(conv(h, 5).relu_(), 6).relu_(), 7)

    def __call__(self, x, depth, grad_steps=None):
        model, width = self.model, self.model.config.width

        def cast(tensor):
            return tensor.to(self.dtype).contiguous(memory_format=self.layout)

        with torch.set_grad_enabled(grad_steps is not None):
            x = cast(x)
            weights = [model.recall.weight[:, :width]]
            weights = [
                cast(w) for w in weights + [c.weight for c in (*model.residual, *model.head)]
            ]
            recall = F.conv2d(x, cast(model.recall.weight[:, width:]), padding=1)
            state = F.conv2d(x, cast(model.projection.weight), padding=1).relu()
            if grad_steps == 0:
                state, recall = state.detach(), recall.detach()
                weights[:5] = [weight.detach() for weight in weights[:5]]
            total = torch.zeros(len(x), 2, *x.shape[2:], device=x.device)
            for _ in range(depth):
                state, total = self.update(state, total, recall, weights)
            return total / depth


class PlainEqR:
    def __init__(self, model, dtype, *, compiled=False):
        self.model, self.dtype = model, dtype
        if compiled:
            self.update = torch.compile(self.update, dynamic=False)

    def update(self, h, injection, layers, rotation, noise):
        config = self.model.config

        def norm(h):
            return F.rms_norm(h, h.shape[-1:], eps=config.eps)

        def swiglu(h, gate_up, down):
            gate, up = F.linear(h, gate_up).chunk(2, -1)
            return F.linear(F.silu(gate) * up, down)

        def rotate(h):
            first, second = h.chunk(2, -1)
            return (h * rotation[0] + torch.cat([-second, first], -1) * rotation[1]).to(h.dtype)

        out = h + injection
        for mix_in, mix_out, gate_up, down in layers:
            if config.mixing == "mixer":
                out = out.mT.contiguous()
                out = norm(out + swiglu(out, mix_in, mix_out)).mT.contiguous()
            else:
                qkv = F.linear(out, mix_in).unflatten(-1, (3, config.heads, -1))
                q, k, v = qkv.permute(2, 0, 3, 1, 4)
                mixed = F.scaled_dot_product_attention(rotate(q), rotate(k), v)
                out = norm(out + F.linear(mixed.transpose(1, 2).flatten(2), mix_out))
            out = norm(out + swiglu(out, gate_up, down))
        out = torch.lerp(h, out, config.damping)
        return out + noise * torch.randn_like(out) if noise else out

    def __call__(self, x, state, depth, grad_steps=None, noise=0.0):
        model, config = self.model, self.model.config
        size, positions = config.width // config.heads, state[0].shape[1]
        steps = torch.arange(0, size, 2, device=x.device) / size
        angles = torch.arange(positions, device=x.device)[:, None] / config.rope_base**steps
        rotation = torch.stack([angles.cos(), angles.sin()]).repeat(1, 1, 2)
        with torch.set_grad_enabled(grad_steps is not None):
            injected = model.embed(x).to(self.dtype)
            layers = [[w.to(self.dtype) for w in layer.parameters()] for layer in model.layers]
            high, low = (part.to(self.dtype) for part in state)
            total = torch.zeros_like(high, dtype=torch.float32)
            for t in range(depth):
                with torch.set_grad_enabled(t >= depth - (grad_steps or 0)):
                    injection = high + injected
                    for _ in range(config.low_updates):
                        low = self.update(low, injection, layers, rotation, noise)
                    high = self.update(high, low, layers, rotation, noise)
                    total = total + high
            return F.linear(total[:, config.prefix :] / depth, model.head)
