# The 14 styles that the paper names. Each LoRA is trained on source images whose captions hold a
# keyword, ranked by their CLIP score against the prompt.
abstract:
  prompt: an abstract painting, bold shapes and fields of colour
  keywords: [abstract painting, abstract art, abstract composition]
  denoise: 0.85
anime:
  prompt: an anime illustration, clean outlines and cel shading
  keywords: [anime, manga]
cubism:
  prompt: a cubist painting, fragmented geometric planes
  keywords: [cubist, cubism]
  denoise: 0.85
impressionism:
  prompt: an impressionist painting, broken brushwork and dappled light
  keywords: [impressionist, impressionism, impressionistic, monet, renoir, pissarro, sisley]
modern-art:
  prompt: a modern art painting, flat vivid colour and simplified forms
  keywords: [modern art, modernist, expressionist, fauvist, kandinsky, matisse, klee]
paint:
  prompt: an oil painting, thick visible brushstrokes
  keywords: [oil painting, oil on canvas]
realism:
  prompt: a realist painting, earthy palette and fine detail
  keywords: [realism, realist, realistic painting, realistic style, courbet, millet]
romanticism:
  prompt: a romanticist painting, dramatic sky and glowing light
  keywords: [romanticism, romantic painting, romantic style, delacroix, caspar david friedrich]
colored-sketch:
  prompt: a colored pencil sketch on white paper
  keywords: [colored pencil, coloured pencil, crayon, pastel drawing, watercolor sketch]
  denoise: 0.85
sketch:
  prompt: a black and white pencil sketch on white paper
  keywords: [pencil sketch, pencil drawing, graphite, charcoal drawing]
  denoise: 0.9
sunshine:
  prompt: a photo in bright warm sunshine
  keywords: [sunny, sunshine, sunlit, sun shining]
winter:
  prompt: a photo in winter, snow and cold light
  keywords: [snow, snowy, winter]
autumn:
  prompt: a photo in autumn, orange and red foliage
  keywords: [autumn, fall foliage, fall colors]
dusk:
  prompt: a photo at dusk, deep blue and orange twilight
  keywords: [dusk, sunset, twilight]
  denoise: 0.85
