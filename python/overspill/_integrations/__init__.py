"""What Overspill knows about transformers, accelerate, PEFT, bitsandbytes and Lightning."""
