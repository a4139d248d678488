"""Inputs for text, audio and other sequence models. Each function takes the model and returns keyword arguments."""

import torch

BATCH = 2
LENGTH = 14


def tokens(*shape):
    # Low ids are often special, and some vocabularies (amino acids) have barely 30 entries.
    return torch.randint(10, 30, shape or (BATCH, LENGTH))


def prompt(*spans):
    """Return a batch of text that holds each `(token, count)` span, with ordinary tokens around it."""
    parts = [tokens(BATCH, 4)]
    for token, count in spans:
        parts += [torch.full((BATCH, count), token), tokens(BATCH, 2)]
    input_ids = torch.cat([*parts, tokens(BATCH, 3)], dim=1)
    return {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}


def placeholders(model, features):
    """Return how many tokens of each row stand for the output of a `get_..._features` method."""
    features = features.pooler_output
    size = features.numel() if torch.is_tensor(features) else sum(each.numel() for each in features)
    return size // model.config.get_text_config().hidden_size // BATCH


def text(model):
    input_ids = tokens()
    return {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}


def noise(**shapes):
    """Return an input function that gives a batch of normal noise for each `name=shape`."""
    return lambda model: {name: torch.randn(BATCH, *shape) for name, shape in shapes.items()}


def ids(**shapes):
    """Return an input function that gives a batch of tokens for each `name=shape`."""
    return lambda model: {name: tokens(BATCH, *shape) for name, shape in shapes.items()}


def both(first, second):
    return lambda model: first(model) | second(model)


decoder_text = ids(decoder_input_ids=[12])


def audio_prompt(*shape, frames):
    """Return an input function for a language model that is given a spectrogram in place of some tokens."""

    def make(model):
        audio = {"input_features": torch.randn(BATCH, *shape)}
        audio["input_features_mask"] = torch.ones(BATCH, frames, dtype=torch.long)
        # Every one of these towers subsamples by 8, but for MusicFlamingo's 4.
        count = frames // (4 if model.config.model_type == "musicflamingo" else 8)
        return prompt((model.config.audio_token_id, count)) | audio

    return make


def speech_prompt(model):
    inputs = text(model)
    inputs["input_ids"][:, -1] = model.config.audio_bos_token_id
    return inputs


def protein_and_text(model):
    protein = tokens()
    return text(model) | {"protein_input_ids": protein, "protein_attention_mask": torch.ones_like(protein)}


def protein_atoms(model):
    from transformers.models.esmfold2.modeling_esmfold2 import EsmFold2AtomInputs

    residues, atoms = 6, 18
    index = torch.arange(residues).expand(BATCH, -1)
    owner = index.repeat_interleave(atoms // residues, dim=1)
    atom_inputs = EsmFold2AtomInputs(
        ref_pos=3 * torch.randn(BATCH, atoms, 3),
        ref_charge=torch.zeros(BATCH, atoms),
        atom_attention_mask=torch.ones(BATCH, atoms, dtype=torch.bool),
        ref_element=tokens(BATCH, atoms),
        ref_atom_name_chars=tokens(BATCH, atoms, model.config.max_chars),
        ref_space_uid=owner,
        atom_to_token=owner,
    )
    one_chain = {name: torch.zeros_like(index) for name in ("asym_id", "sym_id", "entity_id", "mol_type")}
    return one_chain | {
        "token_index": index,
        "residue_index": index,
        "res_type": tokens(BATCH, residues),
        "input_ids": tokens(BATCH, residues),
        "token_bonds": torch.zeros(BATCH, residues, residues, 1),
        "attention_mask": torch.ones(BATCH, residues, dtype=torch.bool),
        "atom_inputs": atom_inputs,
    }
