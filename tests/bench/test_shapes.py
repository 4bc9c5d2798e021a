"""Each kind of shape file gives the same shapes however it was saved, or says what is wrong."""

import contextlib
import json
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from genai_ops.bench import shapes
from genai_ops.bench.shapes import hipblaslt
from genai_ops.cli import main

EXPECTED = ["48x3072x1024", "1x7168x16384"]
FILES = {
    "aiter": "M,N,K,B\n48, 3072, 1024,1\n1,7168,16384 ,16\n",
    "cutlass": "Operation,gemm_kind,m,n,k,batch_count\n"
    "gemm,universal,48,3072,1024,1\ngemm,universal,1,7168,16384,16\n",
    "hipblaslt results": "transA,transB,batch_count,m,n,k\n"
    "T,N,1,3072,48,1024\nT,N,16,7168,1,16384\n",
    "tunable op": "Validator,PT_VERSION,2.9.0\n"
    "GemmTunableOp_BFloat16_TN,tn_3072_48_1024_ld_1024_1024_3072,Default,0.01\n"
    "GemmStridedBatchedTunableOp_float_NN,nn_7168_1_16384_B_16_ld_1_1_1,Gemm_Hipblaslt_7,0.2\n",
    "hipblaslt log": "starting\n"
    "   7 hipblaslt-bench --api_method c -m 3072 -n 48 -k 1024 --lda 1024\n"
    "./hipblaslt-bench --sizem 7168 --sizen=1 \\\n  -k 16384 --batch_count 16\n",
    "hipblaslt yaml": "- { function: matmul, M: 3072, N: 48, K: 1024, lda: 1024 }\n"
    "- function: matmul\n  M: 7168\n  N: [1]\n  K: 16384\n  batch_count: 16\n",
    "list": "48x3072x1024\n1 × 7,168 X 16384  # decoding\n",
}
TABLES = list(FILES)[:4]


def listed(path):
    return [str(entry.shape) for entry in shapes.resolve(str(path), [1])]


@pytest.fixture
def saved(tmp_path):
    def save(text, encoding="utf-8"):
        (tmp_path / "shapes").write_bytes(
            text if isinstance(text, bytes) else text.encode(encoding)
        )
        return tmp_path / "shapes"

    return save


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "  \n"])
def test_any_encoding_and_line_ending(saved, kind, encoding, newline):
    path = saved(f"# Größen\n\n{FILES[kind]}\n".replace("\n", newline), encoding)
    assert listed(path) == EXPECTED
    assert shapes.resolve(str(path), [1])[1].groups == 16 * (kind != "list")


@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize("cell", ["{}", '"{}"', " {} "])
def test_as_a_spreadsheet_saves_it(saved, kind, delimiter, cell):
    rows = [
        ["Shapes für Q3"],
        [],
        *(line.split(",") for line in FILES[kind].splitlines()),
        [""] * 4,
    ]
    text = "".join(delimiter.join(["", *map(cell.format, row), ""]) + "\r\n" for row in rows)
    assert listed(saved(f"sep={delimiter}\r\n{text}", "cp1252")) == EXPECTED


@pytest.mark.parametrize(
    "number",
    [
        '"16,384"',
        "16384.0",
        "16 384",
        "16\xa0384",
        "'16384",
        "016384",
        "1.6384E+04",
        "1.638400e4",
        "16_384",
    ],
)
def test_as_people_write_a_number(saved, number):
    assert listed(saved(f"k,n,m\n{number},2,1\n")) == ["1x2x16384"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("M,N,K\n1,2,3\n1,4,096,8\n", "line 3: it has 4 cells, but the header has 3"),
        ("M;N;K\n1;4.096;8\n", "line 2: N is '4.096', whose point may or may not mark thousands"),
        ("M,N,K\n1,4.10E+03,8\n", r"line 2: N is '4.10E\+03', but must be a whole number"),
        ("M,N,K\n\n1,2\n", "line 3: K is ''"),
        ("M,N,K\n0,2,3\n", "line 2: M is '0'"),
        ("M,N,K\n1,2.5,3\n", "line 2: N is '2.5'"),
        ("name,M,N,K\nTotal,1,2,3\n", "line 2: it is a total"),
        ("M,N,K\n#DIV/0!,2,3\n", "line 2: M is '#DIV/0!'"),
        ('M,N,K\n1,2,"3\n', "line 2: unexpected end"),
        ("M,N,K,m\n1,2,3,4\n", "line 1: each of M, N and K must head one column"),
        ("1,2,3\n", "line 1: '1,2,3' is not MxNxK, and no line is a header"),
        ("M,N,K\n", "it holds no shape"),
        ("", "it holds no shape"),
        (FILES["tunable op"] + "GemmTunableOp_float_NN,nn_12_,x\n", "line 4: it has no key like"),
        ("hipblaslt-bench -m 1 -n 2\n", "line 1: -k is 'missing'"),
        ("- {M: 1, N: 2, K: 3}\n- {M: 1, N: 2}\n", "line 2: K is 'missing'"),
        ("- {M: 1, N: 4,096, K: 3}\n", "line 1: a comma splits a number"),
        ("- {M: 1, N: 2, K: 3\n- x: [\n", r"line \d: it is not YAML"),
        ('{"hidden_size": 8,\n}', "line 2: it is not JSON"),
        ('{"hidden_size": 8}', "its model_type is None, which transformers .* cannot build"),
        ('{"model_type": "llama", "hidden_size": "x"}', "transformers cannot build it"),
        ('{"model_type": "llama", "num_hidden_layers": 1000000000}', "over the limit of 4096"),
        ("Tests:\n- matrix_size: *elsewhere\n", r"line 2: \*elsewhere is defined neither"),
        ("[0]:transA,transB,m,n,k\n    T,N,5\n", "line 2: N is ''"),
        (b"PK\x03\x04", "it is a workbook"),
        (b"1" * (17 << 20), "over the limit of 16 MiB"),
        (
            "{" + ", ".join(f"{name}: {list(range(1, 99))}" for name in "MNK") + "}",
            "over 200,000 shapes",
        ),
    ],
    ids=lambda value: str(value)[:25],
)
def test_a_bad_file_names_its_line_and_cause(saved, text, message):
    with pytest.raises(shapes.ShapeError, match=f"/shapes: .*{message}"):
        listed(saved(text))


@given(
    st.sampled_from(list(FILES.values())),
    st.integers(0, 150),
    st.integers(0, 9),
    st.text('\n,;"{[:&*-1x\x00 ', max_size=4),
)
def test_damage_is_never_a_crash(tmp_path, text, at, removed, inserted):
    (tmp_path / "shapes").write_text(text[:at] + inserted + text[at + removed :])
    try:
        outcome = listed(tmp_path / "shapes")[0]
    except shapes.ShapeError as error:
        outcome = str(error)
    assert outcome[0].isdigit() or outcome.startswith(str(tmp_path))


def layers(source):
    return {
        entry.label: (*entry.shape[1:], entry.groups) for entry in shapes.resolve(str(source), [1])
    }


def test_presets():
    assert layers("llama3-70b") == {
        "qkv_proj": (10240, 8192, 0),
        "o_proj": (8192, 8192, 0),
        "gate_up_proj": (57344, 8192, 0),
        "down_proj": (8192, 28672, 0),
    }
    deepseek = layers("deepseek-v3")
    assert (deepseek["qkv_a_proj"], deepseek["experts.down_proj"]) == (
        (2112, 7168, 0),
        (7168, 2048, 256),
    )
    assert layers("qwen3-moe")["experts.gate_up_proj"] == (3072, 4096, 128)


@pytest.mark.parametrize("family", ["Llama", "Qwen3Moe", "DeepseekV3", "Mixtral", "GPTNeoX"])
def test_a_config_gives_as_many_weights_as_its_model_has(tmp_path, family):
    import torch
    import transformers

    config = getattr(transformers, f"{family}Config")(num_hidden_layers=1)
    config.first_k_dense_replace = config.n_shared_experts = 0
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        layer = getattr(transformers, f"{family}Model")(config).layers[0]
    weights = sum(
        p.numel()
        for name, p in layer.named_parameters()
        if p.dim() > 1 and "gate.weight" not in name
    )
    assert sum(n * k * max(groups, 1) for n, k, groups in layers(tmp_path).values()) == weights
    nested = {"text_config": json.loads((tmp_path / "config.json").read_text())}
    (tmp_path / "nested.json").write_text(json.dumps(nested))
    assert layers(tmp_path / "nested.json") == layers(tmp_path)


def test_a_config_that_asks_for_an_attention_kernel(saved):
    config = {"model_type": "llama", "num_hidden_layers": 1}
    expected = listed(saved(json.dumps(config)))
    for key in ("attn_implementation", "_attn_implementation"):
        assert listed(saved(json.dumps(config | {key: "flash_attention_2"}))) == expected


def test_a_hybrid_models_own_layers(tmp_path):
    import transformers

    transformers.Qwen3NextConfig().save_pretrained(tmp_path)
    assert layers(tmp_path) == {
        "in_proj_qkvz": (12288, 2048, 0),
        "in_proj_ba": (64, 2048, 0),
        "out_proj": (2048, 4096, 0),
        "qkv_proj": (8192 + 2 * 512, 2048, 0),  # Its queries carry a gate.
        "o_proj": (2048, 4096, 0),
        "experts.gate_up_proj": (1024, 2048, 512),
        "experts.down_proj": (2048, 512, 512),
        "shared_expert.gate_up_proj": (1024, 2048, 0),
        "shared_expert.down_proj": (2048, 512, 0),
    }


@pytest.mark.parametrize(
    ("family", "label", "expected"),
    [
        ("GPT2", "c_fc", (3072, 768, 0)),  # It holds its weights as [K, N].
        ("Llama4", "experts.down_proj", (5120, 8192, 16)),  # So do these experts.
        ("SwitchTransformers", "experts.wi", (2048, 768, 8)),  # A list of modules.
        ("NemotronH", "o_proj", (4096, 4096, 0)),  # Its config holds infinity.
    ],
)
def test_other_ways_to_hold_a_weight(tmp_path, family, label, expected):
    import transformers

    getattr(transformers, f"{family}Config")().save_pretrained(tmp_path)
    assert layers(tmp_path)[label] == expected


def test_a_preset_is_its_models_layers(tmp_path):
    import transformers

    transformers.DeepseekV3Config(num_hidden_layers=4).save_pretrained(tmp_path)
    assert layers("deepseek-v3").items() <= layers(tmp_path).items()


PROFILED = "Problem,Provider,gemm_kind,m,n,k,A,B,C,alpha,batch_count,cta_m,Flops/Byte\n"
PROFILED += "1,CUTLASS,universal,16,8,32,fe4m3:row,fe4m3:column,f32:row,1,1,128,9\n"
RESULT = """hipBLASLt version: 1000
Device ID 0 : AMD Instinct MI300X, with 206.1 GB memory, "max." SCLK 2100 MHz
Is supported 1 / Total solutions: 1
[{}]:transA,transB,grouped_gemm,batch_count,m,n,k,alpha,{}hipblaslt-Gflops,us
    T,N,0,1,{},1,{}403.2,10.4
    --Solution index: 7
"""
RUNS = "".join(
    RESULT.format(number, "lda," * (number == 1), f"{64 << number},8,32", "32," * (number == 1))
    for number in range(3)
)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "  Arguments: --m=16 --n=8 --k=32\n" * 1500 + f"CSV Results:\n\n{PROFILED}",
            ["16x8x32"],
        ),
        ("m,n,k,A,B\n16,8,32,f16:row,f16:column\n", ["16x8x32"]),
        (RUNS, ["8x64x32", "8x128x32", "8x256x32"]),
        (
            f"hipblaslt-bench -v\n{RUNS}hipblaslt-bench -m 64 -n 8 -k 32\n"
            "hipblaslt-bench -m 5 -n 6 -k 7",
            ["8x64x32", "8x128x32", "8x256x32", "6x5x7"],
        ),
        ("M,N,K\n1,2,3\nname,K,N,M\nx,4,5,6\n", ["1x2x3", "6x5x4"]),
        ("base: &b {M: 64, N: 16, K: 32}\ncases: [{<<: *b, N: 32}]\n", ["16x64x32", "32x64x32"]),
        ("a: &a {K: 8}\nb: &b {K: 9, N: 2}\ncases: [{<<: [*a, *b], M: 3}]\n", ["2x3x8"]),
        (
            "# hipblaslt-bench --yaml me\n- {M: 8..24..8, N: 1, K: 2}\n",
            ["1x8x2", "1x16x2", "1x24x2"],
        ),
        ("- {grouped_gemm: 2, M: [1, 2], N: [3, 4], K: [5, 6]}\n", ["3x1x5", "4x2x6"]),
        ("Layers:\n  - LayerType: GEMM\n    Size: [64, 8, 32, 1]\n", ["8x64x32"]),
        ('{"cases": [{"M": 64, "N": 8, "K": 32}]}', ["8x64x32"]),
        ('name,M,N,K\n#1 qkv,16,64,64\n#note\n"# x",1,2,3\n', ["16x64x64", "1x2x3"]),
        ("name,M,N,K\n//enc/qkv,16,64,64\n// note\nx,1,2,3\n", ["16x64x64", "1x2x3"]),
        ("M,N,K\n1,2,3\n\ufeffK,N,M\n7,8,9\n", ["1x2x3", "9x8x7"]),
        ("M,N,K,B\n1,2,3,fp8\n", ["1x2x3"]),
        ("# M N K\n- {M: 4, N: 16, K: 32}\n", ["16x4x32"]),
        ("tests: [{M: 1, N: 1, K: 1}]\nmore: [{M: 2, N: 2, K: 2}]\n", ["1x1x1", "2x2x2"]),
        ("Tests:\n- {M: [0, 4], N: 2, K: 3}\n- {M: 1, N: 1, K: 0}\n", ["2x4x3"]),
        ("M,N,K,name\n#16,64,64,old\n1,2,3,#2\n", ["1x2x3"]),
    ],
    ids=lambda value: str(value)[:25],
)
def test_what_the_real_tools_and_people_write(saved, text, expected):
    assert listed(saved(text)) == expected


def test_a_row_that_may_be_a_comment_is_not_dropped_silently(saved):
    with pytest.warns(UserWarning, match="line 2 is taken for a comment"):
        assert listed(saved("name,M,N,K\n# old,16,64,64\nnew,1,2,3\n")) == ["1x2x3"]


def test_a_problem_set_with_included_files(saved, tmp_path):
    (tmp_path / "common.yaml").write_text(
        "include: shapes\nArguments:\n  - M: c_int64\nDefaults: {M: 128, N: 128, K: 128}\n"
        "Definitions:\n  - &small\n    - {M: 8, N: 4, K: 2}\n  - &unused [{M: 9, N: 9, K: 9}]\n"
    )
    path = saved(
        "---\ninclude: common.yaml\ninclude: ../not/here.yaml\nTests:\n"
        "- name: first\n  function:\n    matmul: *precisions\n  batch_count: 3\n"
        "  matrix_size: *small\n"
        "- {name: second, K: 7, matrix_size: [{M: 5, N: 6}]}\n- {name: third, M: 1}\n...\n"
    )
    entries = shapes.resolve(str(path), [1], read := [])
    assert [(label, str(shape), groups) for label, shape, groups in entries] == [
        ("first", "4x8x2", 3),
        ("second", "6x5x7", 0),
        ("third", "128x1x128", 0),
    ]
    assert {each.name for each in read} == {"shapes", "common.yaml"}


@pytest.mark.parametrize("word", ["a", "TunableOp", "1", "-", "nn_"])
def test_a_long_word_takes_linear_time(saved, word):
    """At this length, a pattern that is quadratic would take hours."""
    start = time.process_time()
    with contextlib.suppress(shapes.ShapeError):
        assert listed(saved(FILES["tunable op"] + word * (10**6 // len(word)))) == EXPECTED
    assert time.process_time() - start < 60


@pytest.mark.parametrize("kind", FILES)
def test_pasted_from_a_page(saved, kind):
    text = FILES[kind].replace(",batch_count", ",Batch Count")
    assert listed(saved(f"```\n{text}```\n")) == EXPECTED
    assert shapes.resolve(str(saved(text)), [1])[1].groups == 16 * (kind != "list")


def test_list_shapes_prints_each_once_and_reads_back(saved, capsys):
    assert (
        main(["bench", "--list-shapes", "--shapes", "llama3-8b, 2x3x4,2x3x4", "--tokens", "1,7"])
        == 0
    )
    out = capsys.readouterr().out
    assert out.split()[:2] + out.split()[8:] == ["1x6144x4096", "7x6144x4096", "2x3x4"]
    assert listed(saved(out)) == out.split()


def test_yaml_is_read_without_a_file():
    text = "- {M: 3072, N: 48, K: 1024}\n"
    assert (hipblaslt.is_yaml(text), hipblaslt.is_yaml("48x3072x1024")) == (True, False)
    assert [str(entry.shape) for entry in hipblaslt.from_yaml(text)] == EXPECTED[:1]


MOE_TABLE = (
    "cu_num,token,model_dim,inter_dim,expert,topk,q_dtype_w,q_type,use_g1u1\n"
    "80,16,7168,256,256,8,torch.float8_e4m3fnuz,QuantType.per_1x128,1\n"
    "80,4,2304,1536,8,2,torch.bfloat16,QuantType.No,0\n"
    "256,32,3072,3072,128,4,torch.float4_e2m1fn_x2,QuantType.per_1x32,1\n"
)


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_aiters_table_of_fused_moe(saved, delimiter):
    path = saved("Tuned\r\n\r\n" + MOE_TABLE.replace(",", delimiter), "utf-8-sig")
    assert [(str(each.shape), *each[2:]) for each in shapes.resolve(str(path), [1])] == [
        ("16x256x7168", 256, 8, True, "fused_moe-groupwise"),
        ("4x1536x2304", 8, 2, False, "fused_moe-bf16"),
        ("32x3072x3072", 128, 4, True, "fused_moe-mxfp4"),
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (",8,2,", ",8,9,", "line 3: topk is 9, but expert is only 8"),
        ("7168", "7.168", "line 2: model_dim is '7.168'"),
        ("torch.bfloat16", "torch.int2", "line 3: q_dtype_w is 'torch.int2'"),
        ("No,0", "No,2", "line 3: use_g1u1 is '2'"),
    ],
)
def test_a_bad_row_of_that_table(saved, old, new, message):
    with pytest.raises(shapes.ShapeError, match=message):
        shapes.resolve(str(saved(MOE_TABLE.replace(old, new))), [1])


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("Qwen3Moe", ("5x768x2048", 128, 8, True)),
        ("DeepseekV3", ("5x2048x7168", 256, 8, True)),
        ("GptOss", ("5x2880x2880", 128, 4, True)),
        ("Llama4", ("5x8192x5120", 16, 1, True)),
        ("NemotronH", ("5x7688x4096", 8, 2, False)),
    ],
)
def test_a_models_layer_of_experts(tmp_path, kind, expected):
    import transformers

    getattr(transformers, f"{kind}Config")().save_pretrained(tmp_path)
    (entry,) = shapes.resolve(str(tmp_path), [5], of_experts=True)
    assert (str(entry.shape), *entry[2:5]) == expected
    with pytest.raises(shapes.ShapeError, match="has no experts"):
        shapes.resolve("llama3-8b", [5], of_experts=True)
