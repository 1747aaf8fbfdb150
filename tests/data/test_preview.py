from transformers import LlamaConfig, LlamaForCausalLM

from deca_ds.cli.main import main
from tests.data.samples import tiny_tokenizer, write


def test_preview_marks_what_is_supervised_and_finds_what_was_shortened(tmp_path, capsys):
    config = LlamaConfig(
        vocab_size=128,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        max_position_embeddings=32,
    )
    LlamaForCausalLM(config).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    data = write(tmp_path, f"text,label\n[bold]a,\x1b\n{'long' * 20},no\n")
    command = ["preview", "--model", str(tmp_path), "--data", str(data)]

    assert main(command) == 0
    shown = capsys.readouterr().out
    assert "<s>[bold]a\nLabel:⟦ <unk></s>⟧" in shown and "1 shortened to fit 32 tokens" in shown
    assert r"labels: \x1b (1), no (1)" in shown

    assert main([*command, "--truncated"]) == 0
    shown = capsys.readouterr().out
    assert "line 3: 32 tokens" in shown and "line 2" not in shown
