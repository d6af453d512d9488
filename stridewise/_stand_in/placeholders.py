"""Names that libraries import, annotate with or test for, and that Stridewise does not implement.

No object is an instance of one, and calling one raises `NotImplementedError`. A name that we come
to have for real takes the place of its entry.
"""

from __future__ import annotations

from typing import Any, NoReturn

_FSDP = """BackwardPrefetch CPUOffload FullOptimStateDictConfig FullStateDictConfig
    FullyShardedDataParallel MixedPrecision ShardedOptimStateDictConfig ShardedStateDictConfig
    ShardingStrategy StateDictType"""
_FSDP2 = "CPUOffloadPolicy FSDPModule MixedPrecisionPolicy OffloadPolicy fully_shard"
_DTENSOR = "DTensor DeviceMesh distribute_module distribute_tensor"

PLACEHOLDERS = {
    # Sharding.
    "torch.distributed": "DeviceMesh init_device_mesh",
    "torch.distributed._composable.fsdp": _FSDP2,
    "torch.distributed._functional_collectives": "all_to_all_single_autograd wait_tensor",
    "torch.distributed._tensor": _DTENSOR,
    "torch.distributed.checkpoint": "FileSystemReader FileSystemWriter load save",
    "torch.distributed.checkpoint.state_dict": """StateDictOptions get_model_state_dict
        get_optimizer_state_dict set_model_state_dict set_optimizer_state_dict""",
    "torch.distributed.device_mesh": "DeviceMesh init_device_mesh",
    "torch.distributed.fsdp": f"{_FSDP} {_FSDP2}",
    "torch.distributed.fsdp.fully_sharded_data_parallel": _FSDP,
    "torch.distributed.fsdp.wrap": "size_based_auto_wrap_policy transformer_auto_wrap_policy",
    "torch.distributed.tensor": _DTENSOR,
    "torch.distributed.tensor._utils": "compute_local_shape_and_global_offset",
    "torch.distributed.tensor.parallel": "ColwiseParallel RowwiseParallel parallelize_module",
    "torch.distributed.tensor.placement_types": "_StridedShard",
    # PyTorch's own compilers.
    "torch": "Event Graph ScriptFunction ScriptModule Stream Value",
    "torch._C": "Graph Node ScriptFunction ScriptModule Value _ExcludeDispatchKeyGuard",
    "torch._custom_ops": "custom_op get_ctx impl impl_abstract",
    "torch._dynamo": "OptimizedModule explain export optimize",
    "torch._dynamo.eval_frame": "OptimizedModule",
    "torch._subclasses": "FakeTensor FakeTensorMode",
    "torch._subclasses.fake_tensor": "FakeTensor FakeTensorMode",
    "torch.cuda": "CUDAGraph StreamContext graph graph_pool_handle",
    "torch.fx": "Graph GraphModule Interpreter Node Proxy Tracer Transformer symbolic_trace",
    "torch.fx.graph": "Graph",
    "torch.fx.graph_module": """GraphModule _CodeOnlyModule _USER_PRESERVED_ATTRIBUTES_KEY
        _copy_attr""",
    "torch.fx.node": "Argument Node Target map_arg",
    "torch.fx.proxy": "Proxy",
    "torch.jit": "RecursiveScriptModule ScriptFunction ScriptModule freeze load save",
    "torch.nn.attention.flex_attention": """AuxRequest BlockMask _DEFAULT_SPARSE_BLOCK_SIZE
        and_masks create_block_mask create_mask flex_attention or_masks""",
    # ONNX, and PyTorch's quantization.
    "torch.onnx": "ONNXProgram OperatorExportTypes TensorProtoDataType TrainingMode export",
    "torch.onnx.symbolic_opset9": "masked_fill softmax",
    "torch.onnx.symbolic_opset11": "select squeeze unsqueeze",
    "torch.onnx.symbolic_opset12": "dropout",
    "torch.ao.quantization": """DeQuantStub QConfig QuantStub convert fuse_modules prepare
        quantize_dynamic""",
    # Data pipes.
    "torch.utils.data.datapipes.iter.combinatorics": "ShufflerIterDataPipe",
}


class _Placeholder(type):
    """A class, so that it can be a base, stand in an annotation and be given to `isinstance`."""

    _path: str  # A subclass inherits it, and so is refused under the same name.

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            f"{cls._path} is only a placeholder: Stridewise lacks this part of PyTorch"
        )

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"the placeholder {cls._path} has no attribute {name!r}")
        setattr(cls, name, member := placeholder(f"{cls._path}.{name}"))
        return member

    def __getitem__(cls, parameters: Any) -> _Placeholder:
        return cls

    def __repr__(cls) -> str:
        return f"<placeholder for {cls._path}>"


def placeholder(path: str) -> type:
    module, _, name = path.rpartition(".")
    return _Placeholder(name, (), {"_path": path, "__module__": module})
