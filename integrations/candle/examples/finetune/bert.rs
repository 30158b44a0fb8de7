//! MiniLM-L6, under the names of its published weights, in operations that candle can differentiate.

use candle_core::{D, Module, Result, Tensor};
use candle_nn::{Linear, VarBuilder, linear, ops};

const WORDS: usize = 30522;
const HIDDEN: usize = 384;
const HEADS: usize = 12;

/// candle's `LayerNorm` takes a fused path that has no gradient.
struct Norm([Tensor; 2]);

impl Norm {
    fn new(weights: VarBuilder) -> Result<Self> {
        Ok(Self([weights.get(HIDDEN, "LayerNorm.weight")?, weights.get(HIDDEN, "LayerNorm.bias")?]))
    }

    fn apply(&self, sum: Result<Tensor>) -> Result<Tensor> {
        ops::layer_norm_slow(&sum?, &self.0[0], &self.0[1], 1e-12)
    }
}

struct Layer {
    projections: [Linear; 3],
    attended: Linear,
    widen: Linear,
    narrow: Linear,
    norms: [Norm; 2],
}

impl Layer {
    fn new(weights: VarBuilder) -> Result<Self> {
        let square = |name| linear(HIDDEN, HIDDEN, weights.pp("attention").pp(name));
        Ok(Self {
            projections: [square("self.query")?, square("self.key")?, square("self.value")?],
            attended: square("output.dense")?,
            widen: linear(HIDDEN, 4 * HIDDEN, weights.pp("intermediate.dense"))?,
            narrow: linear(4 * HIDDEN, HIDDEN, weights.pp("output.dense"))?,
            norms: [Norm::new(weights.pp("attention.output"))?, Norm::new(weights.pp("output"))?],
        })
    }

    fn apply(&self, input: &Tensor) -> Result<Tensor> {
        let (batch, length, _) = input.dims3()?;
        let [query, key, value] = self.projections.each_ref().map(|projection| {
            let heads = projection.forward(input)?.reshape((batch, length, HEADS, ()))?;
            heads.transpose(1, 2)?.contiguous()
        });
        let scores = (query?.matmul(&key?.t()?)? / ((HIDDEN / HEADS) as f64).sqrt())?;
        let mixed = ops::softmax(&scores, D::Minus1)?.matmul(&value?)?.transpose(1, 2)?;
        let middle =
            self.norms[0].apply(self.attended.forward(&mixed.flatten_from(2)?)? + input)?;
        self.norms[1]
            .apply(self.narrow.forward(&self.widen.forward(&middle)?.gelu_erf()?)? + middle)
    }
}

pub struct Bert {
    words: Tensor,
    positions: Tensor,
    segments: Tensor,
    norm: Norm,
    layers: Vec<Layer>,
}

impl Bert {
    pub fn new(weights: VarBuilder) -> Result<Self> {
        let table = |rows, name| {
            weights.get((rows, HIDDEN), &format!("embeddings.{name}_embeddings.weight"))
        };
        let layers = (0..6).map(|at| Layer::new(weights.pp("encoder.layer").pp(at)));
        Ok(Self {
            words: table(WORDS, "word")?,
            positions: table(512, "position")?,
            segments: table(2, "token_type")?,
            norm: Norm::new(weights.pp("embeddings"))?,
            layers: layers.collect::<Result<_>>()?,
        })
    }

    /// A vector for each token of each row.
    pub fn encode(&self, tokens: &Tensor) -> Result<Tensor> {
        let (batch, length) = tokens.dims2()?;
        let words =
            self.words.embedding(&tokens.flatten_all()?)?.reshape((batch, length, HIDDEN))?;
        let places = self.positions.narrow(0, 0, length)?.broadcast_add(&self.segments.get(0)?)?;
        let embedded = self.norm.apply(words.broadcast_add(&places))?;
        self.layers.iter().try_fold(embedded, |hidden, layer| layer.apply(&hidden))
    }
}
