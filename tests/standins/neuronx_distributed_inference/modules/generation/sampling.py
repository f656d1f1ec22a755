import torch


def prepare_sampling_params(batch_size, top_k=1, top_p=1.0, temperature=1.0):
    columns = [torch.as_tensor(value, dtype=torch.float32).expand(batch_size) for value in (top_k, top_p, temperature)]
    return torch.stack(columns, dim=1)
